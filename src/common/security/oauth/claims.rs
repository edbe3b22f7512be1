//! What a token's claims must say, and the identity that they give.

use serde_json::{Map, Value};

use super::MAX_TOKEN_BYTES;
use crate::security::check_user_name;

const MAX_GROUPS: usize = 2000;
/// Of a claim's value in an error.
const SHOWN_CHARACTERS: usize = 200;

pub(super) type Claims = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Expectations {
    pub issuer: String,
    pub audiences: Vec<String>,
    pub subject_claim: String,
    pub groups_claim: Option<String>,
    pub skew_ms: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    pub user: String,
    pub groups: Vec<String>,
    /// Until the token expires. Never 0.
    pub lifetime_ms: u64,
}

/// For the log. It quotes a claim only if the token's signature is good.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is larger than {MAX_TOKEN_BYTES} bytes")]
    TooLarge,
    #[error("the token is not a JWT with a supported algorithm")]
    Malformed,
    #[error("the token is unsigned")]
    Unsigned,
    #[error("the token is signed with a symmetric key")]
    Symmetric,
    #[error("the token is signed with an unknown key")]
    UnknownKey,
    #[error("the provider's keys have not been fetched")]
    NoKeys,
    #[error("the token's signature is wrong")]
    WrongSignature,
    #[error("the token expired {0} s ago")]
    Expired(i64),
    #[error("the token is not valid yet, for another {0} s")]
    Early(i64),
    #[error("the token's issuer is {0}, and not sasl.oauthbearer.expected.issuer")]
    WrongIssuer(String),
    #[error("the token's audience is {0}, which is not in sasl.oauthbearer.expected.audience")]
    WrongAudience(String),
    #[error("the token's claim {0:?} is missing or unusable")]
    UnusableClaim(String),
    #[error(
        "the token has more than {MAX_GROUPS} groups, or its provider left them out as too many"
    )]
    TooManyGroups,
    #[error(
        "the token's subject is the name of a SCRAM user: see sasl.oauthbearer.allow.scram.user.names"
    )]
    NamesScramUser,
    #[error("the authorization id is not the token's subject")]
    OtherAuthorizationId,
}

fn shown(claim: Option<&Value>) -> String {
    claim.map_or("missing".into(), |it| {
        it.to_string().chars().take(SHOWN_CHARACTERS).collect()
    })
}

/// A name may hold dots itself, as in `https://example.com/roles`.
fn find<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    let nested = |(at, _)| find(claims.get(&name[..at])?.as_object()?, &name[at + 1..]);
    (claims.get(name).filter(|it| !it.is_null()))
        .or_else(|| name.match_indices('.').find_map(nested))
}

fn time_ms(claims: &Claims, name: &str) -> Result<Option<i64>, TokenError> {
    let in_ms = |it: &Value| it.as_f64().map(|seconds| (seconds * 1000.0) as i64);
    (claims
        .get(name)
        .map(|it| in_ms(it).ok_or_else(|| TokenError::UnusableClaim(name.into()))))
    .transpose()
}

impl Expectations {
    pub fn subject<'a>(&self, claims: &'a Claims) -> Option<&'a str> {
        find(claims, &self.subject_claim)?
            .as_str()
            .filter(|it| check_user_name(it).is_ok())
    }

    pub fn check(&self, claims: &Claims, now_ms: i64) -> Result<Identity, TokenError> {
        let (issuer, audience) = (claims.get("iss"), claims.get("aud"));
        if issuer.is_none_or(|it| *it != *self.issuer) {
            return Err(TokenError::WrongIssuer(shown(issuer)));
        }
        let mut audiences = audience.into_iter().flat_map(|it| {
            it.as_array()
                .map_or(std::slice::from_ref(it), Vec::as_slice)
        });
        if !audiences.any(|it| self.audiences.iter().any(|own| it == own)) {
            return Err(TokenError::WrongAudience(shown(audience)));
        }
        let user = self
            .subject(claims)
            .ok_or_else(|| TokenError::UnusableClaim(self.subject_claim.clone()))?;
        Ok(Identity {
            lifetime_ms: self.lifetime_ms(claims, now_ms)?,
            user: user.into(),
            groups: self.groups(claims)?,
        })
    }

    fn lifetime_ms(&self, claims: &Claims, now_ms: i64) -> Result<u64, TokenError> {
        let expiry_ms =
            time_ms(claims, "exp")?.ok_or_else(|| TokenError::UnusableClaim("exp".into()))?;
        let wait_ms = time_ms(claims, "nbf")?.map_or(0, |it| it.saturating_sub(now_ms));
        match expiry_ms.saturating_sub(now_ms) {
            _ if wait_ms > self.skew_ms => Err(TokenError::Early(wait_ms / 1000)),
            left_ms @ 1.. => Ok(left_ms as u64),
            // Only the skew admits it, and its session has what is left of that.
            left_ms if left_ms > -self.skew_ms => Ok((left_ms + self.skew_ms) as u64),
            left_ms => Err(TokenError::Expired(-(left_ms / 1000))),
        }
    }

    /// A token whose groups cannot all be read is refused, since an ACL may deny one of them.
    fn groups(&self, claims: &Claims) -> Result<Vec<String>, TokenError> {
        let Some(name) = &self.groups_claim else {
            return Ok(Vec::new());
        };
        let groups: Option<Vec<String>> = match find(claims, name) {
            // How Microsoft Entra ID says that the groups did not fit.
            None if claims
                .get("_claim_names")
                .is_some_and(|it| it.get(name).is_some()) =>
            {
                return Err(TokenError::TooManyGroups);
            }
            None => Some(Vec::new()),
            Some(Value::String(list)) if matches!(&**name, "scope" | "scp") => {
                Some(list.split_whitespace().map(Into::into).collect())
            }
            Some(Value::String(only)) => Some(vec![only.clone()]),
            Some(Value::Array(all)) => all.iter().map(|it| it.as_str().map(Into::into)).collect(),
            Some(_) => None,
        };
        match groups {
            None => Err(TokenError::UnusableClaim(name.clone())),
            Some(groups) if groups.len() > MAX_GROUPS => Err(TokenError::TooManyGroups),
            Some(groups) => Ok(groups),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(groups_claim: &str, changes: Value, now_ms: i64) -> Result<Identity, TokenError> {
        let expectations = Expectations {
            issuer: "idp".into(),
            audiences: vec!["a".into(), "b".into()],
            subject_claim: "sub".into(),
            groups_claim: Some(groups_claim.into()),
            skew_ms: 30_000,
        };
        let mut claims = json!({"iss": "idp", "aud": ["x", "b"], "sub": "ann", "exp": 1000})
            .as_object()
            .unwrap()
            .clone();
        claims.extend(changes.as_object().unwrap().clone());
        expectations.check(&claims, now_ms)
    }

    #[test]
    fn a_session_ends_with_its_token_and_the_skew_only_admits() {
        let lifetime = |changes, now_ms| check("g", changes, now_ms).map(|it| it.lifetime_ms);
        assert_eq!(lifetime(json!({}), 990_000), Ok(10_000));
        assert_eq!(lifetime(json!({}), 1_000_000), Ok(30_000));
        assert_eq!(lifetime(json!({}), 1_029_999), Ok(1));
        assert_eq!(lifetime(json!({}), 1_030_000), Err(TokenError::Expired(30)));
        assert_eq!(lifetime(json!({"nbf": 30}), 0), Ok(1_000_000));
        assert_eq!(lifetime(json!({"nbf": 31}), 0), Err(TokenError::Early(31)));
        assert!(lifetime(json!({"exp": 1e300}), 0).is_ok());
        assert!(lifetime(json!({"exp": -1e300}), 1).is_err());
    }

    #[test]
    fn groups_are_read_whole_or_the_token_is_refused() {
        for (claim, changes, expected) in [
            ("g", json!({}), Some(vec![])),
            (
                "g",
                json!({"g": "Domain Admins"}),
                Some(vec!["Domain Admins"]),
            ),
            (
                "scope",
                json!({"scope": "read write"}),
                Some(vec!["read", "write"]),
            ),
            (
                "realm.roles",
                json!({"realm": {"roles": ["a"]}}),
                Some(vec!["a"]),
            ),
            (
                "https://a.b/c.d",
                json!({"https://a.b/c": {"d": ["a"]}}),
                Some(vec!["a"]),
            ),
            ("g", json!({"g": ["a", 1]}), None),
            ("g", json!({"g": {"a": 1}}), None),
            ("g", json!({"_claim_names": {"g": "src1"}}), None),
            ("g", json!({"g": vec!["a"; MAX_GROUPS + 1]}), None),
        ] {
            let groups = check(claim, changes, 0).ok().map(|it| it.groups);
            assert_eq!(
                groups,
                expected.map(|it| it.into_iter().map(String::from).collect()),
                "{claim}"
            );
        }
    }
}
