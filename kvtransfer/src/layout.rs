//! Where blocks lie in a region.

use std::ops::Range;

use crate::extents::Extents;

const PLANES_MAX: usize = 1 << 16;

/// How an engine lays out its KV cache. A block has one page in each plane, and a plane is usually
/// a layer. The page of block `b` starts at `plane + b * stride`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    planes: Vec<usize>,
    page_size: usize,
    stride: usize,
    blocks: usize,
}

impl Layout {
    /// `planes` are offsets into the memory, in the same order on every peer.
    pub fn new(planes: Vec<usize>, page_size: usize, stride: usize, blocks: usize) -> Self {
        let adjoin = planes.windows(2).all(|pair| pair[0].checked_add(page_size) == Some(pair[1]));
        match (planes.first(), page_size.checked_mul(planes.len())) {
            // If a block's pages are adjacent, treat them as one page, to move it in one copy.
            (Some(&first), Some(whole)) if adjoin && whole <= stride => {
                Self { planes: vec![first], page_size: whole, stride, blocks }
            }
            _ => Self { planes, page_size, stride, blocks },
        }
    }

    /// Like [`Self::new`], but never merges adjacent pages. Both sides of a read need the same
    /// planes, and the peer's pages may not be adjacent.
    pub(crate) fn unmerged(
        planes: Vec<usize>,
        page_size: usize,
        stride: usize,
        blocks: usize,
    ) -> Self {
        Self { planes, page_size, stride, blocks }
    }

    /// Whether each block lies inside the same block of `whole`, which must be a packed layout.
    pub(crate) fn is_part_of(&self, whole: &Self) -> bool {
        let fits = |plane: &usize| plane.saturating_add(self.page_size) <= whole.page_size;
        self.stride == whole.stride && self.planes.iter().all(fits)
    }

    /// Blocks side by side, in one plane.
    pub fn packed(block_size: usize, blocks: usize) -> Self {
        Self::new(vec![0], block_size, block_size, blocks)
    }

    /// The bytes of memory that the layout needs. `None` if the layout is empty or too large, or if
    /// its pages are longer than the stride.
    pub(crate) fn required_len(&self) -> Option<usize> {
        let is_valid = (1..=self.stride).contains(&self.page_size)
            && self.blocks <= 1 << 29
            && self.planes.len() <= PLANES_MAX
            && self.page_size.checked_mul(self.planes.len()).is_some();
        let plane_end =
            self.blocks.checked_sub(1)?.checked_mul(self.stride)?.checked_add(self.page_size)?;
        self.planes.iter().max().filter(|_| is_valid)?.checked_add(plane_end)
    }

    pub(crate) fn blocks(&self) -> usize {
        self.blocks
    }

    pub(crate) fn block_size(&self) -> usize {
        self.page_size * self.planes.len()
    }

    pub(crate) fn planes(&self) -> usize {
        self.planes.len()
    }

    fn in_plane(&self, id: u32) -> Range<usize> {
        id as usize * self.stride..id as usize * self.stride + self.page_size
    }

    pub(crate) fn page(&self, id: u32, plane: usize) -> Range<usize> {
        let Range { start, end } = self.in_plane(id);
        self.planes[plane] + start..self.planes[plane] + end
    }

    pub(crate) fn extents(&self, ids: &[u32]) -> Extents {
        Extents::new(ids.iter().map(|&id| self.in_plane(id)), self.planes.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_that_adjoin_are_one() {
        assert_eq!(Layout::new(vec![0, 10, 20], 10, 30, 4), Layout::packed(30, 4));
        let by_layer = Layout::new(vec![0, 40, 80], 10, 10, 4);
        assert_eq!([0, 1, 2].map(|plane| by_layer.page(1, plane)), [10..20, 50..60, 90..100]);
        assert_eq!((by_layer.required_len(), by_layer.block_size()), (Some(120), 30));
    }

    #[test]
    fn an_invalid_layout_has_no_required_length() {
        let layouts = [
            Layout::packed(0, 4),
            Layout::packed(8, 0),
            Layout::packed(usize::MAX, 2),
            Layout::new(vec![], 8, 8, 4),
            Layout::new(vec![0], 8, 7, 4),
        ];
        assert!(layouts.iter().all(|layout| layout.required_len().is_none()));
    }
}
