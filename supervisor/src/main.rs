use std::process::ExitCode;

use cairn_shared::handshake;

fn main() -> ExitCode {
    if std::env::args().nth(1).as_deref() == Some("version") {
        println!("cairn-supervisor {} protocol {}", env!("CARGO_PKG_VERSION"), handshake::VERSION);
        return ExitCode::SUCCESS;
    }
    eprintln!("usage: cairn-supervisor version");
    ExitCode::from(2)
}
