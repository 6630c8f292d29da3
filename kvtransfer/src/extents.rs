//! Scatter lists.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Byte ranges of a region that are read or written as one stream, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(usize, usize)>", into = "Vec<(usize, usize)>")]
pub(crate) struct Extents {
    /// Each range, with the place in the stream where it starts.
    list: Vec<(usize, Range<usize>)>,
    len: usize,
    reach: usize,
}

impl Extents {
    /// The ranges of these blocks, with neighbours merged.
    pub(crate) fn of_blocks(ids: &[u32], block_size: usize) -> Self {
        let mut extents = Self::default();
        for &id in ids {
            let start = id as usize * block_size;
            extents.push(start..start + block_size);
        }
        extents
    }

    fn push(&mut self, range: Range<usize>) {
        let position = self.len;
        self.len += range.len();
        self.reach = self.reach.max(range.end);
        match self.list.last_mut() {
            Some((_, last)) if last.end == range.start => last.end = range.end,
            _ => self.list.push((position, range)),
        }
    }

    /// The length of the stream.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether every range lies in a region of this length.
    pub(crate) fn fits(&self, region_len: usize) -> bool {
        self.reach <= region_len
    }

    /// The ranges that hold this part of the stream, each with its place in the stream.
    pub(crate) fn slice(
        &self,
        part: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + '_ {
        let first = self.list.partition_point(|(at, range)| at + range.len() <= part.start);
        self.list[first..].iter().map_while(move |(at, range)| {
            let (from, to) = (part.start.max(*at), part.end.min(at + range.len()));
            (from < to).then(|| (from, range.start + (from - at)..range.start + (to - at)))
        })
    }

    /// The copies that move this part of the stream: each from an offset here to a range of `other`.
    pub(crate) fn copies_to<'a>(
        &'a self,
        other: &'a Self,
        part: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
        self.slice(part).flat_map(move |(start, from)| {
            other
                .slice(start..start + from.len())
                .map(move |(at, to)| (from.start + (at - start), to))
        })
    }
}

/// On the wire, a range is its start and its length.
impl TryFrom<Vec<(usize, usize)>> for Extents {
    type Error = &'static str;

    fn try_from(ranges: Vec<(usize, usize)>) -> Result<Self, Self::Error> {
        let mut extents = Self::default();
        for (start, len) in ranges {
            match (start.checked_add(len), extents.len.checked_add(len)) {
                (Some(end), Some(_)) if len > 0 => extents.push(start..end),
                _ => return Err("an empty or overflowing range"),
            }
        }
        Ok(extents)
    }
}

impl From<Extents> for Vec<(usize, usize)> {
    fn from(extents: Extents) -> Self {
        extents.list.into_iter().map(|(_, range)| (range.start, range.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_slices_cross_them() {
        let extents = Extents::of_blocks(&[7, 8, 2, 5], 10);
        assert_eq!(Vec::from(extents.clone()), [(70, 20), (20, 10), (50, 10)]);
        let parts: Vec<_> = extents.slice(15..32).collect();
        assert_eq!(parts, [(15, 85..90), (20, 20..30), (30, 50..52)]);
        assert_eq!(extents.slice(40..50).count(), 0);
        let copies: Vec<_> =
            extents.copies_to(&Extents::of_blocks(&[3, 0, 1, 2], 10), 5..25).collect();
        assert_eq!(copies, [(75, 35..40), (80, 0..10), (20, 10..15)]);
        assert!(extents.fits(90) && !extents.fits(89));
    }

    #[test]
    fn ranges_from_a_peer_cannot_overflow() {
        assert!(Extents::try_from(vec![(usize::MAX, 2)]).is_err());
        assert!(Extents::try_from(vec![(0, usize::MAX), (0, 1)]).is_err());
        assert!(Extents::try_from(vec![(3, 0)]).is_err());
    }
}
