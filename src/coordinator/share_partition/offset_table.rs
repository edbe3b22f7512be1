//! A map by offset, for entries that are added in order and mostly leave soon after.
//!
//! A share partition looks each record up about ten times, and walks all of them for each snapshot. Sorted arrays do
//! both faster than a tree.

use std::ops::{Index, RangeInclusive};

use ringlane_protocol::Offset;

pub(super) struct OffsetTable<T> {
    /// Strictly rising.
    offsets: Vec<Offset>,
    /// `None` where an entry was removed. Those are at most a quarter.
    values: Vec<Option<T>>,
    /// Every position before this is empty, and this one is not.
    first: usize,
    len: usize,
}

impl<T> Default for OffsetTable<T> {
    fn default() -> Self {
        Self {
            offsets: Vec::new(),
            values: Vec::new(),
            first: 0,
            len: 0,
        }
    }
}

impl<T> OffsetTable<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn first_offset(&self) -> Option<Offset> {
        self.offsets.get(self.first).copied()
    }

    /// `offset` must be past all in the table.
    pub fn push(&mut self, offset: Offset, value: T) {
        assert!(self.offsets.last() < Some(&offset), "offsets rise");
        if self.values.len() == self.values.capacity() {
            let more = self.values.len() / 4 + 1;
            self.offsets.reserve_exact(more);
            self.values.reserve_exact(more);
        }
        self.offsets.push(offset);
        self.values.push(Some(value));
        self.len += 1;
    }

    /// The position of the first offset that is not before `offset`.
    fn position(&self, offset: Offset) -> usize {
        let (Some(&first), Some(&last)) = (self.offsets.first(), self.offsets.last()) else {
            return 0;
        };
        if !(first..=last).contains(&offset) {
            return usize::from(offset > last) * self.offsets.len();
        }
        // Recent offsets have no gaps between them, and are found at once.
        let lowest = (self.offsets.len() - 1).saturating_sub((last - offset) as usize);
        if self.offsets[lowest] == offset {
            return lowest;
        }
        let end = self.offsets.len().min((offset - first) as usize + 1);
        lowest + self.offsets[lowest..end].partition_point(|it| *it < offset)
    }

    fn find(&self, offset: Offset) -> Option<usize> {
        Some(self.position(offset)).filter(|&at| self.offsets.get(at) == Some(&offset))
    }

    pub fn get_mut(&mut self, offset: Offset) -> Option<&mut T> {
        let position = self.find(offset)?;
        self.values[position].as_mut()
    }

    pub fn remove(&mut self, offset: Offset) -> Option<T> {
        let position = self.find(offset)?;
        let value = self.values[position].take()?;
        self.len -= 1;
        while self.values.get(self.first).is_some_and(Option::is_none) {
            self.first += 1;
        }
        if 4 * self.len < 3 * self.values.len() {
            self.compact();
        }
        Some(value)
    }

    fn compact(&mut self) {
        let mut values = self.values.iter();
        (self.offsets).retain(|_| values.next().is_some_and(Option::is_some));
        self.values.retain(Option::is_some);
        self.offsets.shrink_to(self.len * 3 / 2);
        self.values.shrink_to(self.len * 3 / 2);
        self.first = 0;
    }

    pub fn iter(&self) -> impl Iterator<Item = (Offset, &T)> {
        self.range(Offset(i64::MIN)..=Offset::MAX)
    }

    pub fn range(&self, range: RangeInclusive<Offset>) -> impl Iterator<Item = (Offset, &T)> {
        let start = self.position(*range.start()).max(self.first);
        (self.offsets[start..].iter().zip(&self.values[start..]))
            .take_while(move |(offset, _)| *offset <= range.end())
            .filter_map(|(offset, value)| Some((*offset, value.as_ref()?)))
    }
}

impl<T> Index<&Offset> for OffsetTable<T> {
    type Output = T;

    fn index(&self, offset: &Offset) -> &T {
        let value = self.find(*offset).and_then(|at| self.values[at].as_ref());
        value.expect("the table holds the offset")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_holds_what_a_tree_would_in_at_most_twice_the_room_of_its_entries() {
        for seed in 0..50 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (mut table, mut tree) = (OffsetTable::default(), BTreeMap::new());
            let mut end = random.i64(0..1 << 40);
            for step in 0..2000 {
                let near = Offset(end - random.i64(-2..200));
                if random.u8(..10) < [7, 2][step / 250 % 2] {
                    end += if random.u8(..8) == 0 {
                        random.i64(1..30)
                    } else {
                        1
                    };
                    table.push(Offset(end), step);
                    tree.insert(Offset(end), step);
                } else {
                    let held = tree.keys().nth(random.usize(..=tree.len())).copied();
                    let gone = held.filter(|_| random.u8(..8) > 0).unwrap_or(near);
                    assert_eq!(table.remove(gone), tree.remove(&gone));
                }
                assert_eq!(table.get_mut(near), tree.get_mut(&near));
                assert_eq!(table.first_offset(), tree.keys().next().copied());
                let expected = tree.range(near..=near + 20).map(|(at, it)| (*at, it));
                assert!(table.range(near..=near + 20).eq(expected));
                assert!(
                    table.len() == tree.len() && table.values.capacity() <= 2 * table.len() + 1
                );
            }
            assert!(table.iter().eq(tree.iter().map(|(at, it)| (*at, it))));
        }
    }
}
