//! The console shows each user what the ACLs allow.

use base64::prelude::*;
use ringlane_common::security::acl::{Operation, Permission, Resource};

use super::Secured;
use crate::support::*;

#[test]
fn a_user_and_nobody_see_only_what_they_may() {
    for user in ["ann", "ANONYMOUS"] {
        let secured = Secured::started(&[&format!("admin.login.enable={}", user == "ann")]);
        let mut admin = secured.client("admin");
        admin.create_user("ann");
        for topic in ["readable", "listed", "hidden"] {
            admin.create_topic(topic, 1, &[]);
            admin
                .produce(topic, 0, batch([format!("value of {topic}")]))
                .unwrap();
            admin.commit("own", topic, 0, 0);
            admin.commit("hidden-group", topic, 0, 0);
        }
        admin.create_acls([
            acl(
                Permission::Allow,
                user,
                Operation::Read,
                Resource::Topic,
                "readable",
            ),
            acl(
                Permission::Allow,
                user,
                Operation::Describe,
                Resource::Topic,
                "listed",
            ),
            acl(
                Permission::Allow,
                user,
                Operation::Describe,
                Resource::Group,
                "own",
            ),
        ]);
        let get = |path: &str| {
            let login = BASE64_STANDARD.encode(format!("ann:{}", password_of("ann")));
            let request =
                format!("GET /console/{path} HTTP/1.1\r\nAuthorization: Basic {login}\r\n\r\n");
            secured.broker.http(request.as_bytes()).unwrap()
        };
        for (path, shown) in [
            ("topics", "listed"),
            ("groups", r#""lag":2"#),
            ("group?name=own", "readable"),
            ("records?name=readable&partition=0", "value of readable"),
        ] {
            let body = get(path).body;
            assert!(
                body.contains(shown) && !body.contains("hidden"),
                "{path}: {body}"
            );
        }
        for path in [
            "overview",
            "topic?name=hidden",
            "topic?name=absent",
            "records?name=listed&partition=0",
            "group?name=hidden-group",
            "queue?name=hidden-group",
        ] {
            assert_eq!(get(path).status, 403, "{path}");
        }
    }
}
