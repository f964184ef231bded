//! Asks the kernel how a range of this process is mapped, without touching it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::ops::Range;
use std::os::fd::AsRawFd;

use super::fork::Private;

bitflags::bitflags! {
    /// The values are those of the kernel's `PROCMAP_QUERY_VMA_*`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Protection: u64 {
        const READ = 1;
        const WRITE = 2;
        const SHARED = 8;
    }
}

/// `struct procmap_query` of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    protection: u64,
    unused: [u64; 7],
}

/// `_IOWR('f', 17, struct procmap_query)`
const PROCMAP_QUERY: u32 = 0xC068_6611;

#[derive(Debug)]
pub struct Mappings {
    /// Kept open so that registration works when the program has no descriptor left.
    maps: Option<Private<File>>,
}

impl Mappings {
    pub fn open() -> Self {
        Self {
            maps: File::open("/proc/self/maps").ok().map(Private::new),
        }
    }

    /// What holds for all of `range`, or `None` if a part of it is not mapped.
    pub fn protection(&self, range: Range<u64>) -> Option<Protection> {
        let from_proc = self.maps.as_deref().and_then(|maps| {
            by_query(maps, range.clone())
                .or_else(|_| by_reading(maps, range.clone()))
                .ok()
        });
        from_proc.unwrap_or_else(|| is_mapped(range).then_some(Protection::all()))
    }
}

fn by_query(maps: &File, mut range: Range<u64>) -> io::Result<Option<Protection>> {
    let mut common = Protection::all();
    while !range.is_empty() {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            address: range.start,
            ..Query::default()
        };
        // SAFETY: `query` has the size that it declares, and asks for no strings.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &mut query) } != 0 {
            let error = io::Error::last_os_error();
            return match error.kind() {
                io::ErrorKind::NotFound => Ok(None),
                _ => Err(error),
            };
        }
        common &= Protection::from_bits_truncate(query.protection);
        range.start = query.end;
    }
    Ok(Some(common))
}

fn by_reading(mut maps: &File, mut range: Range<u64>) -> io::Result<Option<Protection>> {
    maps.rewind()?;
    let mut common = Protection::all();
    for line in BufReader::new(maps).split(b'\n') {
        let (mapping, protection) = parse_line(&line?).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.start > range.start {
            break;
        }
        if mapping.end > range.start {
            common &= protection;
            range.start = mapping.end;
            if range.is_empty() {
                return Ok(Some(common));
            }
        }
    }
    Ok(None)
}

fn parse_line(line: &[u8]) -> Option<(Range<u64>, Protection)> {
    let mut fields = line.split(|byte| matches!(byte, b'-' | b' '));
    let mut bound = || u64::from_str_radix(std::str::from_utf8(fields.next()?).ok()?, 16).ok();
    let range = bound()?..bound()?;
    let letters = line.split(|byte| *byte == b' ').nth(1)?;
    let mut protection = Protection::empty();
    protection.set(Protection::READ, letters.contains(&b'r'));
    protection.set(Protection::WRITE, letters.contains(&b'w'));
    protection.set(Protection::SHARED, letters.contains(&b's'));
    Some((range, protection))
}

/// Where there is no /proc, this much can still be known.
fn is_mapped(range: Range<u64>) -> bool {
    let start = range.start & !(rustix::param::page_size() as u64 - 1);
    // SAFETY: an asynchronous msync changes nothing; it only fails on a hole.
    unsafe { libc::msync(start as _, (range.end - start) as usize, libc::MS_ASYNC) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_asking_agrees() {
        static CONSTANT: [u8; 64] = [1; 64];
        let heap = vec![0u8; 1 << 20];
        let range = |bytes: &[u8]| bytes.as_ptr() as u64..bytes.as_ptr_range().end as u64;
        let cases = [
            (range(&CONSTANT), Some(Protection::READ)),
            (range(&heap), Some(Protection::READ | Protection::WRITE)),
            (16..32, None),
            (range(&heap).start..1 << 62, None),
        ];
        let maps = File::open("/proc/self/maps").unwrap();
        for (range, expected) in cases {
            assert_eq!(Mappings::open().protection(range.clone()), expected);
            assert_eq!(by_reading(&maps, range.clone()).unwrap(), expected);
            assert_eq!(is_mapped(range), expected.is_some());
        }
    }
}
