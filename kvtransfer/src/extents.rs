//! Scatter lists.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Byte ranges of a region that are read or written as one stream, in order.
///
/// An engine keeps a page of each block in each of its layers. So the ranges are listed once, and
/// the stream runs through them in each plane in turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Wire", into = "Wire")]
pub(crate) struct Extents {
    /// Each range within a plane, with the total length of the ranges before it.
    list: Vec<(usize, Range<usize>)>,
    /// Where each plane starts in the region.
    planes: Vec<usize>,
    /// The bytes that one plane adds to the stream.
    plane_len: usize,
    /// The highest end of any range, from the start of its plane.
    plane_end: usize,
}

/// The serialized form: each range as its start and length, and then the planes.
type Wire = (Vec<(usize, usize)>, Vec<usize>);

impl Extents {
    /// Repeats `ranges` in each of `planes`. Adjacent ranges are merged.
    pub(crate) fn new(ranges: impl Iterator<Item = Range<usize>>, planes: Vec<usize>) -> Self {
        let mut extents = Self { planes, ..Self::default() };
        ranges.for_each(|range| extents.push(range));
        extents
    }

    fn push(&mut self, range: Range<usize>) {
        let position = self.plane_len;
        self.plane_len += range.len();
        self.plane_end = self.plane_end.max(range.end);
        match self.list.last_mut() {
            Some((_, last)) if last.end == range.start => last.end = range.end,
            _ => self.list.push((position, range)),
        }
    }

    /// The length of the stream.
    pub(crate) fn len(&self) -> usize {
        self.plane_len * self.planes.len()
    }

    pub(crate) fn planes(&self) -> usize {
        self.planes.len()
    }

    /// Whether every range lies in a region of this length.
    pub(crate) fn fits(&self, region_len: usize) -> bool {
        let fits =
            |start: &usize| start.checked_add(self.plane_end).is_some_and(|end| end <= region_len);
        self.planes.iter().all(fits)
    }

    /// The ranges of the region that hold `part` of the stream, each with its stream position.
    pub(crate) fn slice(
        &self,
        part: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + '_ {
        let plane_len = self.plane_len.max(1);
        let touched = part.start / plane_len..part.end.div_ceil(plane_len).min(self.planes.len());
        touched.flat_map(move |plane| {
            let before = plane * plane_len;
            let base = self.planes[plane];
            let part = part.start.saturating_sub(before)..part.end.saturating_sub(before);
            let first = self.list.partition_point(|(start_position, range)| {
                start_position + range.len() <= part.start
            });
            self.list[first..].iter().map_while(move |(start_position, range)| {
                let from = part.start.max(*start_position);
                let to = part.end.min(start_position + range.len());
                let place = |position| base + range.start + (position - start_position);
                (from < to).then(|| (before + from, place(from)..place(to)))
            })
        })
    }

    /// The extents of `part` of the stream alone.
    pub(crate) fn part(&self, part: Range<usize>) -> Self {
        Self::new(self.slice(part).map(|(_, range)| range), vec![0])
    }

    /// The first ranges of `part` of the stream, as many as one system call takes, in a region that
    /// starts at the address `base`.
    pub(crate) fn iovecs(&self, base: usize, part: Range<usize>) -> Vec<libc::iovec> {
        let iovec = |(_, range): (_, Range<usize>)| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(base.wrapping_add(range.start)),
            iov_len: range.len(),
        };
        self.slice(part).map(iovec).take(libc::UIO_MAXIOV as usize).collect()
    }

    /// The copies that move `part` of the stream, each from an offset in this region to a range in
    /// the region of `other`.
    pub(crate) fn copies_to<'a>(
        &'a self,
        other: &'a Self,
        part: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
        self.slice(part).flat_map(move |(start, from)| {
            other
                .slice(start..start + from.len())
                .map(move |(start_position, to)| (from.start + (start_position - start), to))
        })
    }
}

impl TryFrom<Wire> for Extents {
    type Error = &'static str;

    fn try_from((ranges, planes): Wire) -> Result<Self, Self::Error> {
        let mut extents = Self { planes, ..Self::default() };
        let invalid = "an empty or overflowing range";
        for (start, len) in ranges {
            match (start.checked_add(len), extents.plane_len.checked_add(len)) {
                (Some(end), Some(_)) if len > 0 => extents.push(start..end),
                _ => return Err(invalid),
            }
        }
        let total = extents.plane_len.checked_mul(extents.planes.len());
        if total.is_some() && extents.fits(usize::MAX) { Ok(extents) } else { Err(invalid) }
    }
}

impl From<Extents> for Wire {
    fn from(Extents { list, planes, .. }: Extents) -> Self {
        (list.into_iter().map(|(_, range)| (range.start, range.len())).collect(), planes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Extents {
        pub(crate) fn of_blocks(ids: &[usize], size: usize) -> Self {
            Self::new(ids.iter().map(|id| id * size..(id + 1) * size), vec![0])
        }
    }

    #[test]
    fn neighbours_merge_and_slices_cross_them() {
        let extents = Extents::of_blocks(&[7, 8, 2, 5], 10);
        assert_eq!(Wire::from(extents.clone()).0, [(70, 20), (20, 10), (50, 10)]);
        let parts: Vec<_> = extents.slice(15..32).collect();
        assert_eq!(parts, [(15, 85..90), (20, 20..30), (30, 50..52)]);
        assert_eq!(extents.slice(40..50).count(), 0);
        let copies: Vec<_> =
            extents.copies_to(&Extents::of_blocks(&[3, 0, 1, 2], 10), 5..25).collect();
        assert_eq!(copies, [(75, 35..40), (80, 0..10), (20, 10..15)]);
        assert!(extents.fits(90) && !extents.fits(89));
    }

    #[test]
    fn the_stream_runs_through_each_plane_in_turn() {
        let extents = Extents::new([30..40, 10..20].into_iter(), vec![100, 0]);
        let parts: Vec<_> = extents.slice(15..usize::MAX).collect();
        assert_eq!(parts, [(15, 115..120), (20, 30..40), (30, 10..20)]);
        assert!(extents.len() == 40 && extents.fits(140) && !extents.fits(139));
    }

    #[test]
    fn ranges_from_a_peer_cannot_overflow() {
        let hostile = [
            (vec![(usize::MAX, 2)], vec![0]),
            (vec![(0, usize::MAX), (0, 1)], vec![0]),
            (vec![(3, 0)], vec![0]),
            (vec![(0, usize::MAX / 2 + 1)], vec![0, 0]),
            (vec![(0, 2)], vec![usize::MAX]),
        ];
        assert!(hostile.into_iter().all(|wire| Extents::try_from(wire).is_err()));
    }
}
