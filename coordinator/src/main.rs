//! The `cairn` binary.

// glibc keeps freed packs in the arena of whichever thread made them, which triples the server's peak memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cairn::command::main()
}
