//! Whatever whole, safe archive GNU tar extracts, imports the same.

use cairn_tests::files::{Description, assert_same, describe};
use cairn_tests::rig::{Rig, Setup};

use super::{MENAGERIE, bash, refused};

/// Each writes an archive to standard output. `in` has every kind of file, and `plain` what old formats can hold.
const MAKERS: &[&str] = &[
    "tar -cC in .",
    "tar -c in",
    "tar -cC in --format=oldgnu --sparse .",
    "tar -cC in --format=posix --sparse --xattrs --acls .",
    "tar -cC in --format=pax --pax-option=mtime=1234.5,comment=global .",
    "tar -cC in --label=volume --blocking-factor=1 .",
    "tar -cC in --listed-incremental=\"$PWD/snapshot\" .",
    "tar -cC in --hard-dereference --sort=name --mtime=@0 --owner=3000000 --numeric-owner .",
    "tar -cC in src src/main.c hard src",
    "tar -cC plain --format=v7 .",
    "tar -cC plain --format=ustar .",
    "tar -cC plain a/file",
    "tar -cf grown -C plain . && tar -rf grown -C changed . && cat grown",
    "tar -czC in .",
    "tar -cjC in .",
    "tar -cJC in .",
    "tar -cC in --zstd .",
    "tar -cC in . | pzstd -qc -p 2",
    "tar -cC in . | zstd -qc --long=27",
    "tar -cC in . | split -b 1M --filter=gzip",
    "bsdtar -cf - -C in . 2>/dev/null",
    "bsdtar -czf - -C in . 2>/dev/null",
    "bsdtar -cf - -C in --format=pax . 2>/dev/null",
    "bsdtar -cf - -C in --format=gnutar . 2>/dev/null",
    "bsdtar -cf - -C plain --format=ustar .",
    "bsdtar -cf - -C plain --format=v7tar .",
    "git -C repository archive HEAD",
    "git -C repository archive --format=tar.gz --prefix=app-1.0/ HEAD",
    "python3 -m tarfile -c made.tar.gz in && cat made.tar.gz",
    "python3 make.py GNU_FORMAT",
    "python3 make.py PAX_FORMAT",
    "python3 make.py sizes",
    "python3 make.py replacements",
    "python3 make.py old-headers",
];

const MAKE_PY: &str = r#"
import io, sys, tarfile

def member(name, kind=tarfile.REGTYPE, data=b"", size=None, link="", edit=None):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode, info.mtime = kind, link, 0o755, 1000
    info.size = len(data) if size is None else size
    header = bytearray(info.tobuf(tarfile.USTAR_FORMAT, "utf-8"))
    if edit:
        edit(header)
        header[148:156] = b" " * 8
        header[148:155] = b"%06o\0" % sum(byte - 256 * (byte > 127) for byte in header)
    sys.stdout.buffer.write(header + data + bytes(-len(data) % 512))

def blank(start, end):
    return lambda header: header.__setitem__(slice(start, end), bytes(end - start))

if sys.argv[1].endswith("FORMAT"):
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", format=getattr(tarfile, sys.argv[1])) as archive:
        archive.add("in", ".")
    sys.exit()
if sys.argv[1] == "sizes":
    member("folder", tarfile.DIRTYPE, size=4096)
    for number in range(6):
        member(f"folder/{number}", data=b"text")
    member("hard", tarfile.LNKTYPE, size=4, link="folder/0")
    member("soft", tarfile.SYMTYPE, size=8, link="folder/0")
    member("pipe", tarfile.FIFOTYPE, size=512)
    member("slash/", size=1024)
if sys.argv[1] == "replacements":
    member("a", data=b"file")
    member("a", tarfile.DIRTYPE)
    member("a/inside", data=b"kept")
    member("b", tarfile.DIRTYPE)
    member("b", data=b"file")
    member("c", data=b"first")
    member("twin", tarfile.LNKTYPE, link="c")
    member("c", data=b"second")
if sys.argv[1] == "old-headers":
    member("signed-\xe9", data=b"text", edit=lambda header: None)
    member("no-time", data=b"text", edit=blank(136, 148))
    member("no-size", edit=blank(124, 136))
    member("contiguous", tarfile.CONTTYPE, data=b"text")
    member("unknown", b"Q", data=b"text")
    member("extended", b"X", data=b"16 path=renamed\n")
    member("short", data=b"text")
member("last", data=b"text")
sys.stdout.buffer.write(bytes(1024))
"#;

/// A folder that an archive only implies, or adds to later, has the time of the extraction.
fn without_folder_times(description: Description) -> Description {
    let strip = |line: String| if line.starts_with("folder") { line.split(", time").take(1).collect() } else { line };
    description.into_iter().map(|(path, line)| (path, strip(line))).collect()
}

#[tokio::test]
async fn archives_of_every_maker_import_as_gnu_tar_extracts_them() {
    let rig = Rig::start().await;
    std::fs::write(rig.folder().join("make.py"), MAKE_PY).unwrap();
    let prepare = format!(
        "umask 022; mkdir in; (cd in; {MENAGERIE})
         mkdir -p plain/a changed/a; echo old > plain/a/file; ln plain/a/file plain/twin; ln -s a plain/link; echo new > changed/a/file
         cp -a in repository; cd repository; git init -q; git add -A
         git -c user.name=test -c user.email=test@example.org commit -qm all"
    );
    bash(&rig, &prepare).await;
    for (number, maker) in MAKERS.iter().enumerate() {
        // GNU tar does not recognise pzstd's first frame.
        let hint = if maker.contains("pzstd") { "--zstd" } else { "" };
        let script = format!(
            "umask 022; ({maker}) | cat > archive; mkdir theirs-{number}; tar -xpf archive -C theirs-{number} --no-same-owner {hint}
             cairn import --agent shell s{number} - < archive; cairn export s{number} ours-{number}"
        );
        bash(&rig, &script).await;
        let [ours, theirs] =
            ["ours", "theirs"].map(|whose| describe(&rig.folder().join(format!("{whose}-{number}"))).unwrap());
        assert!(theirs.len() > 2, "{maker}");
        assert_same(&without_folder_times(ours), &without_folder_times(theirs), maker);
    }
    assert_eq!(
        bash(&rig, "tar -czf plain.tgz -C plain .; cairn run --agent shell --from plain.tgz 'cat twin'").await,
        "old"
    );
    assert!(bash(&rig, "tar -cC /dev null | cairn import --agent shell device - 2>&1").await.contains("skipped null"));
    rig.finish().await;
}

#[tokio::test]
async fn an_archive_or_a_pattern_that_costs_too_much_is_refused() {
    let rig = Setup::default().config("limits = { checkpoint_size = '8MiB', checkpoint_entries = 100 }").start().await;
    let import = "cairn import --agent shell new";
    bash(&rig, "mkdir in; truncate -s 200M in/zeros; tar -cf bomb.zst --zstd -C in .; echo text > in/zeros").await;
    let long_path = "python3 -c 'import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode=\"w|\") as out: out.addfile(tarfile.TarInfo((\"a\" * 200 + \"/\") * 2000))'";
    for (script, expected) in [
        (format!("{import} bomb.zst --exclude zeros"), &["checkpoint_too_large", "expands"][..]),
        (format!("tar -cC in . | zstd -q --long=30 > wide; {import} wide"), &["archive_invalid", "memory"]),
        (
            format!(
                "tar -czC in . > sum; printf X | dd of=sum bs=1 seek=$(($(wc -c < sum) - 7)) conv=notrunc; {import} sum"
            ),
            &["archive_invalid"],
        ),
        (format!("{import} in --exclude \"$(printf '{{a,%.0s' {{1..20000}})\""), &["invalid_argument", "at most"]),
        (format!("{import} in --exclude \"$(printf '{{a,%.0s' {{1..65}})\""), &["invalid_argument", "braces"]),
        (
            format!("{long_path} > long; {import} long --exclude \"$(printf '*a%.0s' {{1..500}})\""),
            &["too long to match"],
        ),
    ] {
        refused(&rig, &script, expected).await;
    }
    refused(&rig, "cairn ls new", &["session_not_found"]).await;
    rig.finish().await;
}
