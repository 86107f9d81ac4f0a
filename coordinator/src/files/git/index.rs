//! Reads the paths in git's index, which are the tracked files. See gitformat-index(5).

/// Version 4 shares the starts of paths, so a small index could stand for far more bytes than it has.
const MAX_PATH_BYTES: usize = 256 << 20;
/// An entry's times, numbers and size, which come before its id.
const STAT_BYTES: usize = 40;
const EXTENDED: u16 = 0x4000;

/// Adds the paths to `paths`. It stops at damage, where git would refuse the index.
pub fn read_paths(index: &[u8], id_bytes: usize, paths: &mut Vec<Box<[u8]>>) -> Option<()> {
    let number = |at: usize| Some(u32::from_be_bytes(index.strip_prefix(b"DIRC")?.get(at..at + 4)?.try_into().ok()?));
    let (version, count) = (number(0)?, number(4)?);
    let (mut rest, mut path, mut total) = (index.get(12..)?, Vec::new(), 0);
    for _ in 0..count {
        let flags = u16::from_be_bytes(*rest.get(STAT_BYTES + id_bytes..)?.first_chunk()?);
        let fixed = STAT_BYTES + id_bytes + if flags & EXTENDED == 0 { 2 } else { 4 };
        rest = rest.get(fixed..)?;
        let dropped = if version == 4 { take_number(&mut rest)? } else { path.len() };
        path.truncate(path.len().checked_sub(dropped)?);
        let length = memchr::memchr(0, rest)?;
        path.extend_from_slice(&rest[..length]);
        let padded = if version == 4 { length + 1 } else { (fixed + length + 1).next_multiple_of(8) - fixed };
        rest = rest.get(padded..)?;
        total = Some(total + path.len()).filter(|total| *total <= MAX_PATH_BYTES)?;
        paths.push(path[..].into());
    }
    Some(())
}

/// git's own form of a number of variable length.
fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *bytes.split_off_first()?;
        value = value.checked_add(usize::from(byte & 0x7f))?;
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_index_yields_no_more_paths_than_it_has_room_for(version in 2_u8..5, entries: Vec<u8>) {
            let (index, mut paths) = ([&b"DIRC\0\0\0"[..], &[version, 255, 255, 255, 255], &entries].concat(), Vec::new());
            read_paths(&index, 20, &mut paths);
            prop_assert!(paths.len() <= entries.len() / 63);
        }
    }
}
