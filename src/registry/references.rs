//! Follows a schema's references to the texts that it is parsed with.

use std::collections::{BTreeMap, BTreeSet};

use crate::format::Source;
use crate::limits::{MAX_REFERENCE_DEPTH, MAX_REFERENCED_BYTES, MAX_REFERENCES};
use crate::log::Reference;

/// A version's text, and its own references.
type Found<'a> = (&'a str, &'a [Reference]);

/// Each comes after those that it refers to. A name stands for one version, in whatever order references are given: that
/// which the schema itself refers to, or else the highest.
pub fn sources<'a>(
    own: &'a [Reference],
    find: impl Fn(&Reference) -> Option<Found<'a>>,
) -> Result<Vec<Source<'a>>, String> {
    let (mut all, mut level, mut bytes) = (BTreeMap::new(), Vec::from_iter(own), 0);
    for depth in 1.. {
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
        if level.is_empty() {
            break;
        }
    }
    let (direct, mut all) = (BTreeSet::from_iter(own), Vec::from_iter(all));
    all.sort_by_key(|(it, _)| (direct.contains(it), it.version));
    let (mut by_name, mut sources) = (BTreeMap::new(), Vec::new());
    for (reference, found) in all {
        by_name.insert(&*reference.name, found);
    }
    add(own, &mut by_name, &mut sources);
    Ok(sources)
}

fn add<'a>(
    references: &'a [Reference],
    left: &mut BTreeMap<&str, Found<'a>>,
    sources: &mut Vec<Source<'a>>,
) {
    for Reference { name, .. } in references {
        if let Some((text, further)) = left.remove(&**name) {
            add(further, left, sources);
            sources.push(Source { name, text });
        }
    }
}
