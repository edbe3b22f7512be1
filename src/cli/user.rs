//! `ringlane user`.

use std::io::{IsTerminal, stdin};

use clap::{Args, Subcommand, value_parser};
use ringlane_client::Client;
use ringlane_common::security::read_secret_from;
use ringlane_common::security::scram::{Hash, ITERATIONS};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{CredentialInfo, DescribeUserScramCredentialsResult};
use serde_json::json;

use super::output::{Output, table};
use super::{Outcome, values};

#[derive(Subcommand)]
pub enum Command {
    /// Create a user, whose password is read from standard input
    Create(Password),
    /// Change a user's password to the one on standard input, and end its connections
    Alter(Password),
    /// List the users and their mechanisms
    List,
    /// Delete a user, and end its connections. Its ACLs and quotas stay
    Delete {
        #[arg(value_parser = values::name)]
        name: String,
    },
}

#[derive(Args)]
pub struct Password {
    #[arg(value_parser = values::name)]
    name: String,
    /// How often the password is hashed
    #[arg(long, value_name = "N", default_value_t = *ITERATIONS.start())]
    #[arg(value_parser = value_parser!(u32).range(i64::from(*ITERATIONS.start())..=i64::from(*ITERATIONS.end())))]
    iterations: u32,
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    let (verb, name) = match command {
        Command::List => return list(client, output).await,
        Command::Create(given) => match client.users(Some(&given.name)).await {
            Ok(_) => {
                return Err(format!(
                    "user {:?} exists; `user alter` changes its password",
                    given.name
                )
                .into());
            }
            Err(error) if error.code() == Some(ErrorCode::RESOURCE_NOT_FOUND) => {
                ("Created", set_password(given, client).await?)
            }
            Err(error) => return Err(error.into()),
        },
        Command::Alter(given) => {
            client.users(Some(&given.name)).await?;
            (
                "Changed the password of",
                set_password(given, client).await?,
            )
        }
        Command::Delete { name } => {
            let found = client.users(Some(&name)).await?;
            let credentials = found.iter().flat_map(|user| &user.credential_infos);
            client
                .delete_credentials(&name, credentials.map(|credential| credential.mechanism))
                .await?;
            ("Deleted", name)
        }
    };
    output.show(&json!({ "name": name }), || {
        format!("{verb} user {name:?}\n")
    })
}

async fn set_password(Password { name, iterations }: Password, client: &Client) -> Outcome<String> {
    if stdin().is_terminal() {
        return Err(
            "a password typed here would show: send it through a pipe, or from a file with <"
                .into(),
        );
    }
    let password = read_secret_from(stdin(), "the password on standard input")?;
    client.set_password(&name, &password, iterations).await?;
    Ok(name)
}

async fn list(client: &Client, output: Output) -> Outcome {
    let name = |credential: &CredentialInfo| {
        Hash::from_code(credential.mechanism).map_or("unknown", |hash| hash.mechanism().name())
    };
    let mechanisms = |user: &DescribeUserScramCredentialsResult| {
        user.credential_infos.iter().map(name).collect::<Vec<_>>()
    };
    let users = client.users(None).await?;
    let rows: Vec<_> = users
        .iter()
        .map(|user| json!({ "name": user.user, "mechanisms": mechanisms(user) }))
        .collect();
    output.show(&rows, || {
        table(
            ["USER", "MECHANISMS"],
            users
                .iter()
                .map(|user| [user.user.clone(), mechanisms(user).join(",")]),
        )
    })
}
