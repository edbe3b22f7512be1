//! `ringlane acl`.

use clap::{Args, Subcommand};
use ringlane_client::Client;
use ringlane_common::security::acl::{
    ANY, Acl, CLUSTER, Operation, Pattern, Permission, Resource, WILDCARD,
};
use ringlane_protocol::messages::{AclCreation, DeleteAclsFilter};

use super::output::{Output, count, table};
use super::{Outcome, values};

#[derive(Subcommand)]
pub enum Command {
    /// Allow each principal each operation on each resource
    Allow(Selection),
    /// Deny them, whatever other ACLs allow
    Deny(Selection),
    /// List the ACLs that match every option given
    List(Selection),
    /// Delete the ACLs that `list` shows for the same options
    Delete {
        #[command(flatten)]
        selection: Selection,
        /// Show them, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct Selection {
    /// User:NAME or just NAME, Group:NAME, or * for everyone. May be repeated
    #[arg(long, value_parser = principal)]
    principal: Vec<String>,
    /// Separated by commas
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    operation: Vec<Operation>,
    /// A topic; * for all. May be repeated
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    topic: Vec<String>,
    /// A consumer or share group; * for all. May be repeated
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    group: Vec<String>,
    /// A transactional id; * for all. May be repeated
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    transactional_id: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
    /// The names are prefixes
    #[arg(long)]
    prefixed: bool,
    /// The client's IP address, or a range such as 10.0.0.0/8 [default: any]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<String>,
}

fn principal(text: &str) -> Result<String, String> {
    let text = values::name(text)?;
    Ok(if text.contains(':') {
        text
    } else {
        format!("User:{text}")
    })
}

impl Selection {
    fn resources(&self) -> Vec<(Resource, Pattern, &str)> {
        let pattern = if self.prefixed {
            Pattern::Prefixed
        } else {
            Pattern::Literal
        };
        let lists = [
            (Resource::Topic, &self.topic),
            (Resource::Group, &self.group),
            (Resource::TransactionalId, &self.transactional_id),
        ];
        let named = lists.into_iter().flat_map(|(resource, names)| {
            names
                .iter()
                .map(move |name| (resource, pattern, name.as_str()))
        });
        named
            .chain(
                self.cluster
                    .then_some((Resource::Cluster, Pattern::Literal, CLUSTER)),
            )
            .collect()
    }

    fn is_empty(&self) -> bool {
        self.principal.is_empty()
            && self.operation.is_empty()
            && self.resources().is_empty()
            && self.host.is_none()
    }

    fn acls(&self, permission: Permission) -> Outcome<Vec<Acl>> {
        let mut acls = Vec::new();
        for (resource, pattern, name) in self.resources() {
            if pattern == Pattern::Prefixed && name.ends_with(WILDCARD) {
                return Err(format!(
                    "in the prefix {name:?}, * would stand for itself: leave it out"
                )
                .into());
            }
            for principal in &self.principal {
                for &operation in &self.operation {
                    let acl = Acl::from_codes(AclCreation {
                        resource_type: resource as i8,
                        resource_name: name.into(),
                        resource_pattern_type: pattern as i8,
                        principal: principal.clone(),
                        host: self.host.clone().unwrap_or(WILDCARD.into()),
                        operation: operation as i8,
                        permission_type: permission as i8,
                    })?;
                    acl.check()?;
                    acls.push(acl);
                }
            }
        }
        if acls.is_empty() {
            return Err("an ACL needs --principal, --operation, and one of --topic, --group, --transactional-id and --cluster".into());
        }
        Ok(acls)
    }

    async fn find(&self, client: &Client) -> Outcome<Vec<Acl>> {
        fn admits<T: PartialEq>(wanted: &[T], found: &T) -> bool {
            wanted.is_empty() || wanted.contains(found)
        }
        let filter = DeleteAclsFilter {
            resource_type_filter: ANY,
            resource_name_filter: None,
            pattern_type_filter: if self.prefixed && !self.cluster {
                Pattern::Prefixed as i8
            } else {
                ANY
            },
            principal_filter: None,
            host_filter: self.host.clone(),
            operation: ANY,
            permission_type: ANY,
        };
        let (mut acls, resources) = (client.acls(filter).await?, self.resources());
        acls.retain(|acl| {
            admits(&self.principal, &acl.principal)
                && admits(&self.operation, &acl.operation)
                && admits(&resources, &(acl.resource, acl.pattern, &acl.name))
        });
        Ok(acls)
    }
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    let create = async |selection: Selection, permission| -> Outcome<_> {
        let acls = selection.acls(permission)?;
        client.create_acls(&acls).await?;
        Ok((Some("Created"), acls))
    };
    let (verb, acls) = match command {
        Command::Allow(selection) => create(selection, Permission::Allow).await?,
        Command::Deny(selection) => create(selection, Permission::Deny).await?,
        Command::List(selection) => (None, selection.find(client).await?),
        Command::Delete { selection, .. } if selection.is_empty() => {
            return Err("say which ACLs to delete, for example with --principal or --topic".into());
        }
        Command::Delete {
            selection,
            dry_run: true,
        } => (Some("Would delete"), selection.find(client).await?),
        Command::Delete {
            selection,
            dry_run: false,
        } => {
            let acls = selection.find(client).await?;
            client.delete_acls(&acls).await?;
            (Some("Deleted"), acls)
        }
    };
    let row = |acl: &Acl| {
        [
            acl.permission.name(),
            &acl.principal,
            &acl.host,
            acl.operation.name(),
            acl.resource.name(),
            acl.pattern.name(),
            &acl.name,
        ]
        .map(str::to_owned)
    };
    output.show(&acls, || {
        let summary = verb.map(|verb| format!("{verb} {}\n", count(acls.len(), "ACL")));
        let heading = [
            "PERMISSION",
            "PRINCIPAL",
            "HOST",
            "OPERATION",
            "RESOURCE",
            "PATTERN",
            "NAME",
        ];
        summary.unwrap_or_default() + &table(heading, acls.iter().map(row))
    })
}
