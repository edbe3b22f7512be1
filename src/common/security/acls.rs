//! All ACLs, indexed so that a decision costs a few lookups however many there are.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::GenericHashMap;
use imbl::shared_ptr::DefaultSharedPtr;
use ringlane_schema::cluster::AclT;
use rustc_hash::FxBuildHasher;

use super::acl::{Acl, Filter, Operation, Pattern, Permission, Resource, WILDCARD};
use super::{Principal, USER_PREFIX};

const EVERY_USER: &str = "User:*";
/// An ACL and its place in the index, without its texts.
const ACL_BYTES: usize = 384;

/// Each resource name's ACLs, sorted. Only administrators choose the keys, so a fast hash is safe.
type ByName = GenericHashMap<String, Arc<Vec<Arc<Acl>>>, FxBuildHasher, DefaultSharedPtr>;

/// The ACLs of one resource type.
#[derive(Clone, Debug, Default)]
struct ResourceIndex {
    literal: ByName,
    prefixed: ByName,
    /// The number of prefixed ACLs for each length of prefix. A lookup tries only these lengths.
    prefix_lengths: BTreeMap<usize, usize>,
}

impl ResourceIndex {
    fn all(&self) -> impl Iterator<Item = &Arc<Vec<Arc<Acl>>>> {
        self.literal.values().chain(self.prefixed.values())
    }

    fn applying_to(&self, name: &str) -> impl Iterator<Item = &Arc<Vec<Arc<Acl>>>> {
        let lengths = self.prefix_lengths.range(..=name.len());
        let prefixed = lengths.filter_map(|(&length, _)| self.prefixed.get(name.get(..length)?));
        let literal = [name, WILDCARD]
            .into_iter()
            .filter_map(|name| self.literal.get(name));
        literal.chain(prefixed)
    }
}

/// Of one resource name's ACLs, those that allow or deny the operation to the principal.
fn covering<'a>(
    acls: &'a [Arc<Acl>],
    principal: &'a Principal,
    operation: Operation,
) -> impl Iterator<Item = &'a Arc<Acl>> {
    let of = move |name: &'a str| {
        let first = acls.partition_point(|acl| acl.principal.as_str() < name);
        acls[first..]
            .iter()
            .take_while(move |acl| acl.principal == name)
    };
    // A token may have hundreds of groups, and a resource thousands of ACLs, so the shorter list is walked.
    let of_groups = match principal.groups.is_empty() {
        true => &[],
        false => &acls[..acls.partition_point(|acl| acl.principal.as_str() < USER_PREFIX)],
    };
    let (scanned, searched) = match of_groups.len() <= principal.groups.len() {
        true => (of_groups, &[][..]),
        false => (&[][..], &*principal.groups),
    };
    (of(&principal.name).chain(of(EVERY_USER)))
        .chain(scanned.iter().filter(|acl| principal.is(&acl.principal)))
        .chain(searched.iter().flat_map(move |group| of(group)))
        .filter(move |acl| acl.covers(operation, principal.address))
}

/// Cloning is cheap: a clone shares everything that it does not change.
#[derive(Clone, Debug, Default)]
pub struct Acls {
    by_resource_type: BTreeMap<Resource, Arc<ResourceIndex>>,
    count: usize,
    held_bytes: usize,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether it is a copy of `other` that has not changed since.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let [own, other] =
            [self, other].map(|acls| acls.by_resource_type.values().map(Arc::as_ptr));
        own.eq(other)
    }

    pub fn apply(&mut self, record: AclT) -> Result<(), String> {
        let (is_removal, acl) = (
            record.is_removal,
            Acl::from_codes(super::acl::creation_of(record))?,
        );
        if self.contains(&acl) != is_removal {
            return Ok(());
        }
        let index = Arc::make_mut(self.by_resource_type.entry(acl.resource).or_default());
        let step = if is_removal { -1 } else { 1 };
        self.count = self.count.strict_add_signed(step);
        let bytes = ACL_BYTES + 2 * acl.name.len() + acl.principal.len() + acl.host.len();
        self.held_bytes = self.held_bytes.strict_add_signed(step * bytes as isize);
        let by_name = match acl.pattern {
            Pattern::Literal => &mut index.literal,
            Pattern::Prefixed => {
                let count = index.prefix_lengths.entry(acl.name.len()).or_default();
                *count = count.strict_add_signed(step);
                index.prefix_lengths.retain(|_, count| *count > 0);
                &mut index.prefixed
            }
        };
        let acls = Arc::make_mut(by_name.entry(acl.name.clone()).or_default());
        match acls.binary_search_by(|other| (**other).cmp(&acl)) {
            Ok(_) if acls.len() == 1 => drop(by_name.remove(&acl.name)),
            Ok(position) => drop(acls.remove(position)),
            Err(position) => acls.insert(position, Arc::new(acl)),
        }
        Ok(())
    }

    fn named(&self, resource: Resource, pattern: Pattern, name: &str) -> &[Arc<Acl>] {
        let found = self
            .by_resource_type
            .get(&resource)
            .and_then(|index| match pattern {
                Pattern::Literal => index.literal.get(name),
                Pattern::Prefixed => index.prefixed.get(name),
            });
        found.map_or(&[], |acls| acls)
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let acls = self.named(acl.resource, acl.pattern, &acl.name);
        acls.binary_search_by(|other| (**other).cmp(acl)).is_ok()
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Acl>> {
        let lists = self.by_resource_type.values().flat_map(|index| index.all());
        lists.flat_map(|acls| acls.iter())
    }

    /// The matching ACLs, sorted, and the number of ACLs that were examined.
    pub fn select(&self, filter: &Filter) -> (Vec<Arc<Acl>>, usize) {
        let resource = Resource::from_code(filter.0.resource_type_filter);
        let pattern = Pattern::from_code(filter.0.pattern_type_filter);
        let (candidates, count): (Box<dyn Iterator<Item = _>>, _) =
            match (resource, pattern, &filter.0.resource_name_filter) {
                (Ok(resource), Ok(pattern), Some(name)) => {
                    let acls = self.named(resource, pattern, name);
                    (Box::new(acls.iter()), acls.len())
                }
                _ => (Box::new(self.iter()), self.count),
            };
        let mut found: Vec<_> = candidates
            .filter(|acl| filter.matches(acl))
            .cloned()
            .collect();
        found.sort_unstable();
        (found, count)
    }

    /// Whether the operation is allowed. A deny overrides any allow. `None` if no ACL applies to
    /// the resource, for any principal.
    pub fn allow(
        &self,
        principal: &Principal,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> Option<bool> {
        let mut decision = None;
        for acls in self.by_resource_type.get(&resource)?.applying_to(name) {
            decision.get_or_insert(false);
            for acl in covering(acls, principal, operation) {
                if acl.permission == Permission::Deny {
                    return Some(false);
                }
                decision = Some(true);
            }
        }
        decision
    }

    /// Whether the operation is allowed on some resource of this type, existing or not, as Kafka's
    /// `authorizeByResourceType`.
    pub fn authorize_by_resource_type(
        &self,
        principal: &Principal,
        operation: Operation,
        resource: Resource,
        allow_if_no_acl: bool,
    ) -> bool {
        // No literal ACL names this, so it stands for the names that only a prefix or `*` reaches.
        const UNNAMED: &str = "\0";
        let allows = |name: &str| {
            self.allow(principal, operation, resource, name)
                .unwrap_or(allow_if_no_acl)
        };
        let lists = self
            .by_resource_type
            .get(&resource)
            .into_iter()
            .flat_map(|index| index.all());
        allows(UNNAMED)
            || lists
                .flat_map(|acls| covering(acls, principal, operation))
                .any(|acl| match acl.pattern {
                    Pattern::Literal => allows(&acl.name),
                    Pattern::Prefixed => allows(&format!("{}{UNNAMED}", acl.name)),
                })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use Operation::*;
    use Pattern::*;
    use Permission::*;
    use ringlane_protocol::messages::AclCreation;

    use super::*;

    fn acl(
        permission: Permission,
        user: &str,
        host: &str,
        operation: Operation,
        pattern: Pattern,
        name: &str,
    ) -> Acl {
        let given = AclCreation {
            resource_type: Resource::Topic as i8,
            resource_name: name.into(),
            resource_pattern_type: pattern as i8,
            principal: if user.contains(':') {
                user.into()
            } else {
                format!("User:{user}")
            },
            host: host.into(),
            operation: operation as i8,
            permission_type: permission as i8,
        };
        Acl::from_codes(given).unwrap()
    }

    fn all(list: &[Acl]) -> Acls {
        let mut acls = Acls::default();
        list.iter()
            .for_each(|acl| acls.apply(acl.record(false)).unwrap());
        acls
    }

    fn ann_at(address: &str) -> Principal {
        Principal::new("ann", address.parse().unwrap())
    }

    #[test]
    fn allowing_implies_describing_but_denying_does_not() {
        let acls = all(&[
            acl(Allow, "ann", "*", Write, Prefixed, "a"),
            acl(Deny, "*", "*", Write, Literal, "ab"),
        ]);
        let allow = |operation, name| acls.allow(&ann_at("::1"), operation, Resource::Topic, name);
        assert_eq!(allow(Write, "aa"), Some(true));
        assert_eq!(allow(Read, "aa"), Some(false));
        assert_eq!(allow(Write, "ab"), Some(false));
        assert_eq!(allow(Describe, "ab"), Some(true));
        assert_eq!(allow(Describe, "b"), None);
        assert_eq!(allow(Describe, "é"), None);
    }

    #[test]
    fn a_host_is_an_address_in_any_spelling_or_a_range() {
        for (host, address, expected) in [
            ("10.1.2.3", "10.1.2.3", true),
            ("10.1.2.3", "::ffff:10.1.2.3", true),
            ("10.1.2.3", "10.1.2.4", false),
            ("0:0:0:0:0:0:0:1", "::1", true),
            ("10.0.0.0/8", "10.255.0.1", true),
            ("10.0.0.0/8", "11.0.0.1", false),
            ("0.0.0.0/0", "::1", false),
        ] {
            let acls = all(&[acl(Allow, "ann", host, Read, Literal, "t")]);
            let decision = acls.allow(&ann_at(address), Read, Resource::Topic, "t");
            assert_eq!(decision, Some(expected), "{host} and {address}");
        }
        for host in ["localhost", "", "10.0.0.0/33", "10.*"] {
            let problem = acl(Deny, "ann", host, Read, Literal, "t").check();
            assert!(problem.unwrap_err().contains("host"));
        }
    }

    #[test]
    fn by_resource_type_an_allow_that_denies_cover_wholly_does_not_count() {
        let allow = |pattern, name| acl(Allow, "ann", "*", Write, pattern, name);
        let deny = |pattern, name| acl(Deny, "ann", "*", All, pattern, name);
        for (acls, expected) in [
            (vec![], false),
            (vec![allow(Literal, "ab")], true),
            (vec![allow(Literal, "ab"), deny(Prefixed, "a")], false),
            (vec![allow(Prefixed, "a"), deny(Literal, "a")], true),
            (vec![allow(Prefixed, "a"), deny(Literal, "*")], false),
            (vec![allow(Literal, "*"), deny(Prefixed, "a")], true),
        ] {
            let found = all(&acls).authorize_by_resource_type(
                &ann_at("::1"),
                Write,
                Resource::Topic,
                false,
            );
            assert_eq!(found, expected, "{acls:?}");
        }
    }

    #[test]
    fn the_index_decides_as_a_scan_does_through_random_changes() {
        fn pick<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
            choices[random.usize(..choices.len())]
        }
        let random = &mut fastrand::Rng::with_seed(7);
        let (mut acls, mut model) = (Acls::default(), BTreeSet::new());
        let names = ["a", "ab", "abc", "b", "*"];
        for _ in 0..5000 {
            let is_removal = model.len() > random.usize(..16);
            let changed = match model.iter().nth(random.usize(..=model.len())) {
                Some(present) if is_removal => Acl::clone(present),
                _ => acl(
                    pick(random, &[Allow, Allow, Deny]),
                    pick(
                        random,
                        &["an", "ann", "anne", "*", "Group:a", "Group:ann", "Group:b"],
                    ),
                    pick(random, &["*", "10.0.0.1", "10.0.0.2"]),
                    pick(random, &[All, Read, Write, Describe]),
                    pick(random, &[Literal, Prefixed]),
                    pick(random, &names),
                ),
            };
            acls.apply(changed.record(is_removal)).unwrap();
            if is_removal {
                model.remove(&changed)
            } else {
                model.insert(changed)
            };
            assert_eq!(
                (acls.count(), acls.iter().count()),
                (model.len(), model.len())
            );

            let (operation, name) = (pick(random, &[Read, Describe]), pick(random, &names));
            let groups = Vec::from_iter(["b", "a", "c"].into_iter().filter(|_| random.bool()));
            let principal = ann_at("10.0.0.1").in_groups(groups.iter().map(|it| it.to_string()));
            let is_hers = |name: &str| {
                name.strip_prefix("Group:")
                    .map_or(["User:ann", EVERY_USER].contains(&name), |it| {
                        groups.contains(&it)
                    })
            };
            let applying = || model.iter().filter(|acl| acl.applies_to(name));
            let says = |permission| {
                applying().any(|acl| {
                    is_hers(&acl.principal)
                        && acl.permission == permission
                        && acl.covers(operation, principal.address)
                })
            };
            let expected = applying().next().map(|_| says(Allow) && !says(Deny));
            assert_eq!(
                acls.allow(&principal, operation, Resource::Topic, name),
                expected
            );
        }
    }
}
