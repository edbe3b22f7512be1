//! Follows a schema's references to the texts that it is parsed with. The order in which references are given has no
//! effect, as it has none on a schema's fingerprint.

use std::collections::{BTreeMap, BTreeSet};

use crate::format::Source;
use crate::limits::{MAX_REFERENCE_DEPTH, MAX_REFERENCED_BYTES, MAX_REFERENCES};
use crate::log::Reference;

/// A version's text, and its own references.
type Found<'a> = (&'a str, &'a [Reference]);

/// All that a schema's references lead to.
pub struct Referred<'a> {
    own: BTreeSet<&'a Reference>,
    all: BTreeMap<&'a Reference, Found<'a>>,
}

impl<'a> Referred<'a> {
    pub fn follow(
        own: &'a [Reference],
        find: impl Fn(&Reference) -> Option<Found<'a>>,
    ) -> Result<Self, String> {
        let (mut all, mut level, mut bytes, mut depth) =
            (BTreeMap::new(), Vec::from_iter(own), 0, 0);
        while !level.is_empty() {
            depth += 1;
            for reference @ Reference {
                subject, version, ..
            } in std::mem::take(&mut level)
            {
                if all.contains_key(reference) {
                    continue;
                }
                let found = find(reference).ok_or_else(|| {
                    format!("it refers to version {version} of {subject:?}, which does not exist")
                })?;
                all.insert(reference, found);
                bytes += found.0.len();
                if depth > MAX_REFERENCE_DEPTH
                    || all.len() > MAX_REFERENCES
                    || bytes > MAX_REFERENCED_BYTES
                {
                    return Err(format!(
                        "its references, with theirs, may be {MAX_REFERENCES} schemas of {MAX_REFERENCED_BYTES} bytes in all, {MAX_REFERENCE_DEPTH} deep"
                    ));
                }
                level.extend(found.1);
            }
        }
        Ok(Self {
            own: own.iter().collect(),
            all,
        })
    }

    /// Each comes after those that it refers to. Of several with one name the last counts, and that is the version which
    /// the schema itself refers to, or else the highest.
    pub fn sources(&self) -> Vec<Source<'a>> {
        let (mut order, mut seen) = (Vec::new(), BTreeSet::new());
        let further = self
            .own
            .iter()
            .flat_map(|it| BTreeSet::from_iter(self.all[it].1));
        further
            .chain(self.own.iter().copied())
            .for_each(|it| self.add(it, &mut seen, &mut order));
        let mut ranked = order.clone();
        ranked.sort_by_key(|it| (self.own.contains(it), it.version));
        let last_by_name =
            |all: &[&'a Reference]| BTreeMap::from_iter(all.iter().map(|&it| (&it.name, it)));
        let last = last_by_name(&order);
        order.extend(
            last_by_name(&ranked)
                .into_values()
                .filter(|it| last[&it.name] != *it),
        );
        order
            .iter()
            .map(|it| Source {
                name: &it.name,
                text: self.all[it].0,
            })
            .collect()
    }

    fn add(
        &self,
        reference: &'a Reference,
        seen: &mut BTreeSet<&'a Reference>,
        order: &mut Vec<&'a Reference>,
    ) {
        if seen.insert(reference) {
            BTreeSet::from_iter(self.all[reference].1)
                .into_iter()
                .for_each(|it| self.add(it, seen, order));
            order.push(reference);
        }
    }

    /// For the formats that find a text by its name, and would take one of these for the other.
    pub(crate) fn check_names(&self) -> Result<(), String> {
        let mut texts = BTreeMap::<_, BTreeMap<_, BTreeSet<_>>>::new();
        for (it, (text, _)) in &self.all {
            texts
                .entry(&it.name)
                .or_default()
                .entry(&it.subject)
                .or_default()
                .insert(text);
        }
        for (name, subjects) in texts {
            let mut pairs = subjects.iter().zip(subjects.iter().skip(1));
            if let Some(((one, _), (other, _))) =
                pairs.find(|(one, other)| one.1.is_disjoint(other.1))
            {
                return Err(format!(
                    "among its references, with theirs, {name:?} names both {one:?} and {other:?}, which differ"
                ));
            }
        }
        Ok(())
    }
}
