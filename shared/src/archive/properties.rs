//! Property tests: the reader returns what the writer wrote, and a damaged archive is refused or stays in bounds.

use futures::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;

use super::read::ArchiveReader;
use super::*;

fn path() -> impl Strategy<Value = Vec<u8>> {
    let name = vec(prop_oneof![1..b'/', b'0'..=255], 1..70).prop_filter("a name", |name| is_valid_name(name));
    vec(name, 1..4).prop_map(|names| names.join(&b'/'))
}

fn file() -> impl Strategy<Value = MemberKind> {
    (vec((1..5000_u64, 1..600_u64), 0..4), 0..2_u64, 0..2_u64).prop_map(|(parts, first_hole, last_hole)| {
        let (mut runs, mut size) = (Vec::new(), 0);
        for (hole, data) in parts {
            size += if runs.is_empty() { hole * first_hole } else { hole };
            runs.push(size..size + data);
            size += data;
        }
        MemberKind::File { size: size + (last_hole << 40), runs }
    })
}

fn members() -> impl Strategy<Value = Vec<Member>> {
    let links = prop_oneof![path().prop_map(MemberKind::Symlink), path().prop_map(MemberKind::HardLink)];
    let kind = prop_oneof![file(), links, Just(MemberKind::Folder), Just(MemberKind::Fifo)];
    let mtime = (prop_oneof![-2..2_i64, any::<i64>()], prop_oneof![Just(0), 0..1_000_000_000_u32]);
    let member = |(path, mode, (seconds, nanos), kind)| Member { path, mode, mtime: Mtime { seconds, nanos }, kind };
    vec((path(), 0..=0o7777_u32, mtime, kind).prop_map(member), 1..4)
}

fn archive(members: &[Member]) -> Vec<u8> {
    let whole = |member: &Member| {
        let length = member.kind.data_bytes();
        [write::header(member), vec![b'x'; length.try_into().unwrap()], padding(length).to_vec()].concat()
    };
    members.iter().flat_map(whole).chain(write::END.iter().copied()).collect()
}

fn read(bytes: &[u8]) -> Result<Vec<Member>, Failure> {
    let all = async {
        let (mut reader, mut members) = (ArchiveReader::new(bytes), Vec::new());
        while let Some(member) = reader.next().await? {
            members.push(member);
        }
        reader.finish().await.map(|()| members)
    };
    all.now_or_never().unwrap()
}

proptest! {
    #[test]
    fn what_is_written_is_read_back(members in members()) {
        prop_assert_eq!(read(&archive(&members)), Ok(members));
    }

    #[test]
    fn an_archive_that_is_cut_short_is_refused(members in members(), cut: prop::sample::Index) {
        let whole = archive(&members);
        prop_assert!(read(&whole[..cut.index(whole.len() - BLOCK)]).is_err());
    }

    #[test]
    fn damage_never_yields_a_path_or_a_run_out_of_bounds(
        members in members(),
        edits in vec((any::<prop::sample::Index>(), prop::sample::select(&b"0179-./\n =xSLKg\0\x80\xff"[..])), 1..6),
    ) {
        let mut bytes = archive(&members);
        let headers: Vec<_> = (0..bytes.len()).step_by(BLOCK).filter(|at| bytes[at + 257..].starts_with(b"ustar")).collect();
        let written: Vec<_> = (0..bytes.len()).filter(|at| !b"\0x".contains(&bytes[*at])).collect();
        edits.iter().for_each(|(at, byte)| bytes[*at.get(&written)] = *byte);
        // Recompute the checksums, or the reader would refuse nearly every damaged header before parsing it.
        for at in headers {
            let mut header = tar::Header::from_byte_slice(&bytes[at..at + BLOCK]).clone();
            header.set_cksum();
            bytes[at..at + BLOCK].copy_from_slice(header.as_bytes());
        }
        match read(&bytes) {
            Err(failure) => prop_assert_eq!(failure.reason, Reason::ArchiveInvalid),
            Ok(members) => for Member { path, kind, .. } in members {
                prop_assert_eq!(normalize(&path), Some(path));
                if let MemberKind::File { size, runs } = kind {
                    prop_assert!(runs.iter().all(|run| run.start < run.end && run.end <= size));
                }
            }
        }
    }
}
