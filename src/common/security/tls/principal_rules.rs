//! `ssl.principal.mapping.rules` (KIP-371): the first rule that matches a certificate's subject gives the user name.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::config::{Kind, Value};

#[derive(Clone, Debug)]
pub struct PrincipalRules {
    text: String,
    /// `None` stands for DEFAULT, which keeps the subject.
    rules: Vec<Option<Rule>>,
}

#[derive(Clone, Debug)]
struct Rule {
    /// The pattern, anchored at both ends.
    whole: Regex,
    pattern: Regex,
    /// In the syntax of the `regex` crate.
    replacement: String,
    change_case: fn(&str) -> String,
}

impl PrincipalRules {
    /// `None` if no rule matches, or the name comes out empty.
    pub fn user_of(&self, subject: &str) -> Option<String> {
        let apply = |rule: &Option<Rule>| match rule {
            None => Some(subject.into()),
            Some(rule) => (rule.whole.is_match(subject))
                .then(|| (rule.change_case)(&rule.pattern.replace_all(subject, &rule.replacement))),
        };
        self.rules
            .iter()
            .find_map(apply)
            .filter(|it| !it.is_empty())
    }
}

impl Rule {
    fn new(pattern: &str, replacement: &str, case: &str) -> Option<Self> {
        let compiled = Regex::new(pattern).ok()?;
        Some(Self {
            whole: Regex::new(&format!("^(?:{pattern})$")).ok()?,
            replacement: from_java(replacement, compiled.captures_len() - 1),
            pattern: compiled,
            change_case: match case {
                "L" => str::to_lowercase,
                "U" => str::to_uppercase,
                _ => str::to_owned,
            },
        })
    }
}

/// In Java a backslash escapes, and `$1a` is group 1 and a letter. Kafka keeps a reference to a missing group as text.
fn from_java(replacement: &str, groups: usize) -> String {
    static SPECIAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\(.)|\$([0-9]+)").expect("it is valid"));
    let translate = |found: &Captures| {
        let Some(digits) = found.get(2).map(|it| it.as_str()) else {
            return found[1].replace('$', "$$");
        };
        let mut splits = (1..=digits.len()).rev().map(|it| digits.split_at(it));
        match splits.find(|(number, _)| number.parse().is_ok_and(|it: usize| it <= groups)) {
            Some((number, rest)) => format!("${{{number}}}{rest}"),
            None => format!("$${digits}"),
        }
    };
    SPECIAL.replace_all(replacement, translate).into()
}

impl Value for PrincipalRules {
    const KIND: Kind = Kind::String;

    fn parse(text: &str) -> Option<Self> {
        static FIRST: LazyLock<Regex> = LazyLock::new(|| {
            let part = r"((?:\\.|[^\\/])*)";
            Regex::new(&format!(
                r"^(?:DEFAULT|RULE:{part}/{part}/([LU]?))\s*(?:,[\s,]*|$)"
            ))
            .expect("it is valid")
        });
        let (mut rules, mut rest) = (Vec::new(), text);
        while !rest.is_empty() {
            let found = FIRST.captures(rest)?;
            rules.push(match found.get(1) {
                Some(pattern) => Some(Rule::new(pattern.as_str(), &found[2], &found[3])?),
                None => None,
            });
            rest = &rest[found[0].len()..];
        }
        (!rules.is_empty()).then(|| Self {
            text: text.into(),
            rules,
        })
    }

    fn expected() -> String {
        "a comma-separated list of DEFAULT and RULE:PATTERN/REPLACEMENT/, with an optional L or U at the end, where the \
        pattern is a regular expression without look-around or back-references"
            .into()
    }
}

impl PartialEq for PrincipalRules {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_give_the_names_that_kafka_gives() {
        let several = r"RULE:^CN=(.*?),OU=ServiceUsers.*$/$1/, RULE:^CN=(.*?),OU=(.*?),O=(.*?)$/$1@$2/L,RULE:^.*[Cc][Nn]=([a-z.]*).*$/$1/U";
        for (rules, subject, user) in [
            (several, "CN=Shop,OU=ServiceUsers,O=x", Some("Shop")),
            (several, "CN=Ann,OU=Ops,O=x", Some("ann@ops")),
            (several, "O=x,CN=bob", Some("BOB")),
            (several, "O=x", None),
            ("RULE:CN=a/x/,DEFAULT", "CN=ab", Some("CN=ab")),
            (
                r"RULE:^CN=(.*)\/(.*)$/$2_\/$10\$1$3/",
                "CN=a/b",
                Some("b_/a0$1$3"),
            ),
            ("RULE:^CN=(?<name>.*)$/${name}/", "CN=ann", Some("ann")),
            ("RULE:^CN=(x?).*$/$1/,DEFAULT", "CN=ann", None),
        ] {
            let found = PrincipalRules::parse(rules).unwrap().user_of(subject);
            assert_eq!(found.as_deref(), user, "{rules} on {subject}");
        }
        for rules in [
            "",
            "default",
            "RULE:a/b",
            "RULE:(/b/",
            "RULE:a/b/X",
            "RULE:(?!a).*/b/",
            "RULE:a)(b/c/",
        ] {
            assert!(PrincipalRules::parse(rules).is_none(), "{rules}");
        }
    }
}
