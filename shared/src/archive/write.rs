//! Writes the headers of a pax archive, with sparse files in GNU's format 1.0.

use tar::{EntryType, Header};

use super::{BLOCK, Member, MemberKind, padding};
use crate::format::Mtime;

/// The end-of-archive marker.
pub const END: &[u8] = &[0; 2 * BLOCK];
const NAME_FIELD_BYTES: usize = 100;
/// The uid and gid of every member. It is the agent's and not 0, so that unpacking as root never creates a program that
/// is set-user-id root.
const AGENT_UID: u64 = 1000;

/// Encodes all that comes before a member's data: its headers and any sparse map. The caller then writes the data and
/// its [`padding`].
pub fn header(member: &Member) -> Vec<u8> {
    let mut path = if member.path.is_empty() { b".".to_vec() } else { member.path.clone() };
    let (mut records, mut map) = (Vec::new(), Vec::new());
    let (kind, target) = match &member.kind {
        MemberKind::File { size, runs } => {
            if member.kind.data_bytes() < *size {
                record(&mut records, "GNU.sparse.major", b"1");
                record(&mut records, "GNU.sparse.minor", b"0");
                record(&mut records, "GNU.sparse.name", &path);
                record(&mut records, "GNU.sparse.realsize", size.to_string().as_bytes());
                // Put a different name in the plain header. A reader without sparse support would otherwise extract the
                // map and the data under the real name.
                path = [b"GNUSparseFile.0/", super::split(&path).1].concat();
                path.truncate(NAME_FIELD_BYTES);
                let lines: String =
                    runs.iter().map(|run| format!("{}\n{}\n", run.start, run.end - run.start)).collect();
                map = format!("{}\n{lines}{size}\n0\n", runs.len() + 1).into_bytes();
                map.extend(padding(map.len() as u64));
            }
            (EntryType::Regular, &[][..])
        }
        MemberKind::Folder => {
            path.push(b'/');
            (EntryType::Directory, &[][..])
        }
        MemberKind::Symlink(target) => (EntryType::Symlink, &target[..]),
        MemberKind::HardLink(target) => (EntryType::Link, &target[..]),
        MemberKind::Fifo => (EntryType::Fifo, &[][..]),
        MemberKind::Device => (EntryType::Char, &[][..]),
    };
    for (key, value) in [("path", &path[..]), ("linkpath", target)] {
        if value.len() > NAME_FIELD_BYTES {
            record(&mut records, key, value);
        }
    }
    let seconds = u32::try_from(member.mtime.seconds);
    if member.mtime.nanos != 0 || seconds.is_err() {
        record(&mut records, "mtime", decimal(member.mtime).as_bytes());
    }

    let block = |kind, name: &[u8], target: &[u8], size| {
        let mut header = Header::new_ustar();
        let fields = header.as_old_mut();
        for (field, value) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
            field.iter_mut().zip(value).for_each(|(slot, byte)| *slot = *byte);
        }
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(member.mode);
        header.set_uid(AGENT_UID);
        header.set_gid(AGENT_UID);
        header.set_mtime(seconds.unwrap_or(0).into());
        header.set_cksum();
        *header.as_bytes()
    };
    let own = block(kind, &path, target, map.len() as u64 + member.kind.data_bytes());
    if records.is_empty() {
        return own.to_vec();
    }
    let length = records.len() as u64;
    [&block(EntryType::XHeader, b"PaxHeader", b"", length)[..], &records, padding(length), &own, &map].concat()
}

/// Appends a pax record. It begins with its own length, which counts the digits of that length too.
fn record(records: &mut Vec<u8>, key: &str, value: &[u8]) {
    let rest = key.len() + value.len() + " =\n".len();
    let digits = |number: usize| number.to_string().len();
    records.extend(format!("{} {key}=", rest + digits(rest + digits(rest))).as_bytes());
    records.extend(value);
    records.push(b'\n');
}

/// A time as pax writes it: seconds since 1970, with a fraction.
fn decimal(Mtime { seconds, nanos }: Mtime) -> String {
    if seconds < 0 && nanos > 0 {
        format!("-{}.{:09}", (seconds + 1).unsigned_abs(), 1_000_000_000 - nanos)
    } else {
        format!("{seconds}.{nanos:09}")
    }
}
