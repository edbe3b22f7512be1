//! AlterUserScramCredentials (KIP-554), and the first user. Only keys derived from a password are recorded.

use std::collections::BTreeMap;

use ringlane_common::security::scram::{Credential, Hash, ITERATIONS};
use ringlane_common::security::{User, check_user_name};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_runtime::random_id;
use ringlane_schema::cluster::{DecoyKeyT, MetadataRecordT};

use super::{ApiError, Draft, done};
use crate::controller::ControllerResponse;

const MAX_USERS: usize = 20_000;
const MAX_SALT_BYTES: usize = 256;

/// A mechanism's code and its new credential, or `None` to remove it.
type Step = (i8, Option<ScramCredentialUpsertion>);

fn unacceptable(problem: impl ToString) -> ApiError {
    ApiError::new(ErrorCode::UNACCEPTABLE_CREDENTIAL, problem)
}

fn credential(hash: Hash, given: &ScramCredentialUpsertion) -> Result<Credential, ApiError> {
    let iterations = given.iterations.max(0) as u32;
    if !ITERATIONS.contains(&iterations) {
        let (least, most) = ITERATIONS.into_inner();
        Err(unacceptable(format!(
            "The iterations must be from {least} to {most}."
        )))
    } else if !(1..=MAX_SALT_BYTES).contains(&given.salt.len()) {
        Err(unacceptable(format!(
            "A salt has 1 to {MAX_SALT_BYTES} bytes."
        )))
    } else if given.salted_password.is_empty() {
        Err(unacceptable("The salted password is empty."))
    } else {
        Ok(hash.credential(&given.salted_password, &given.salt, iterations))
    }
}

impl Draft {
    /// Does nothing while an earlier first user exists, so that a restart undoes no change.
    pub(super) fn add_first_user(&mut self, user: User) -> Result<ControllerResponse, ApiError> {
        if !self.image.users.iter().any(|user| user.is_super) {
            if self.image.users.get(&user.name).is_some() {
                return Err(ApiError::new(
                    ErrorCode::DUPLICATE_RESOURCE,
                    "an ordinary user has that name",
                ));
            }
            self.write_user(user);
        }
        Ok(done())
    }

    fn write_user(&mut self, user: User) {
        if self.image.users.decoy_key.is_nil() {
            self.write(MetadataRecordT::DecoyKey(Box::new(DecoyKeyT {
                key: random_id().into(),
            })));
        }
        self.write(MetadataRecordT::User(Box::new(user)));
    }

    pub(super) fn alter_users(
        &mut self,
        request: AlterUserScramCredentialsRequest,
    ) -> AlterUserScramCredentialsResponse {
        let mut by_user = BTreeMap::<String, Vec<Step>>::new();
        for ScramCredentialDeletion { name, mechanism } in request.deletions {
            by_user.entry(name).or_default().push((mechanism, None));
        }
        for given in request.upsertions {
            by_user
                .entry(given.name.clone())
                .or_default()
                .push((given.mechanism, Some(given)));
        }
        let alter = |(user, steps): (String, Vec<Step>)| {
            let (error_code, error_message) = ApiError::fields(self.alter_user(&user, &steps));
            AlterUserScramCredentialsResult {
                user,
                error_code,
                error_message,
            }
        };
        AlterUserScramCredentialsResponse {
            results: by_user.into_iter().map(alter).collect(),
            ..Default::default()
        }
    }

    fn alter_user(&mut self, name: &str, steps: &[Step]) -> Result<(), ApiError> {
        check_user_name(name).map_err(unacceptable)?;
        let mut user = match self.image.users.get(name) {
            Some(user) => user.clone(),
            None if self.image.users.iter().len() >= MAX_USERS => {
                return Err(ApiError::new(
                    ErrorCode::POLICY_VIOLATION,
                    format!("A cluster has at most {MAX_USERS} users."),
                ));
            }
            None => self.check_memory().map(|()| User {
                name: name.into(),
                ..User::default()
            })?,
        };
        let before = user.credentials.clone();
        for (place, (code, given)) in steps.iter().enumerate() {
            let unknown = || {
                ApiError::new(
                    ErrorCode::UNSUPPORTED_SASL_MECHANISM,
                    format!("The SCRAM mechanism {code} is unknown."),
                )
            };
            let hash = Hash::from_code(*code).ok_or_else(unknown)?;
            if steps[..place].iter().any(|(earlier, _)| earlier == code) {
                return Err(ApiError::new(
                    ErrorCode::DUPLICATE_RESOURCE,
                    "The request alters this credential more than once.",
                ));
            }
            let removed = user
                .credentials
                .extract_if(.., |old| old.mechanism == *code)
                .count();
            match given {
                Some(given) => user.credentials.push(credential(hash, given)?),
                None if removed == 0 => {
                    let problem =
                        format!("The user has no {} credential.", hash.mechanism().name());
                    return Err(ApiError::new(ErrorCode::RESOURCE_NOT_FOUND, problem));
                }
                None => {}
            }
        }
        // The old password must not go on working with another mechanism, whose keys cannot be derived from these.
        // Adding a mechanism is no change of password: that is how Kafka's tools set the second one.
        let is_replaced = |old: &Credential| {
            user.credentials
                .iter()
                .any(|new| new.mechanism == old.mechanism && new != old)
        };
        if before.iter().any(is_replaced) {
            user.credentials
                .retain(|it| steps.iter().any(|(code, _)| *code == it.mechanism));
        }
        self.write_user(user);
        Ok(())
    }
}
