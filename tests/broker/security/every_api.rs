//! Every advertised API, in seeded requests of every version, from clients that lack the rights.

use std::collections::BTreeSet;
use std::fmt::Debug;

use ringlane_common::security::acl::{CLUSTER, Operation, Permission, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, Request};
use uuid::Uuid;

use super::Secured;
use crate::mutation::{Odd, Source};
use crate::support::*;

const ROUNDS: usize = 30;
/// They refuse nobody, or leave out what may not be seen.
const NEVER_REFUSED: [ApiKey; 6] = {
    use ApiKey::*;
    [
        ApiVersions,
        SaslHandshake,
        SaslAuthenticate,
        DescribeCluster,
        ListGroups,
        ListTransactions,
    ]
};

/// They change records, offsets, or a group's or transaction's state, as clients do all day. The audit log leaves them out.
const EVERYDAY_WRITES: [ApiKey; 16] = {
    use ApiKey::*;
    [
        Produce,
        OffsetCommit,
        FindCoordinator,
        JoinGroup,
        Heartbeat,
        LeaveGroup,
        SyncGroup,
        InitProducerId,
        AddPartitionsToTxn,
        AddOffsetsToTxn,
        EndTxn,
        TxnOffsetCommit,
        ConsumerGroupHeartbeat,
        ShareGroupHeartbeat,
        ShareFetch,
        ShareAcknowledge,
    ]
};

/// The response as text. `None` if the connection was closed instead.
fn ask<R: Request<Response: Debug> + Odd + 'static>(
    client: &mut Client,
    source: &mut Source,
) -> Option<String> {
    let (version, mut request) = (source.random.i16(R::VERSIONS), R::odd(source, ""));
    without_waiting(&mut request);
    let id = client.send_version(version, &request).ok()?;
    Some(format!(
        "{:?}",
        client.receive_version::<R>(version, id).ok()?
    ))
}

/// So that each request is answered, and at once.
fn without_waiting(request: &mut dyn std::any::Any) {
    if let Some(produce) = request.downcast_mut::<ProduceRequest>() {
        produce.acks = 1;
    } else if let Some(fetch) = request.downcast_mut::<FetchRequest>() {
        (fetch.max_wait_ms, fetch.session_epoch) = (0, -1);
    }
}

macro_rules! dispatch {
    ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {
        fn ask_api(api: ApiKey, client: &mut Client, source: &mut Source) -> Option<String> {
            match api {
                $(ApiKey::$name => ask::<$request>(client, source),)*
                _ => panic!("{api} is advertised, but is not one of Kafka's"),
            }
        }
    };
}
ringlane_protocol::with_apis!(dispatch);

fn advertised(client: &mut Client) -> Vec<ApiKey> {
    let served = client.call(&ApiVersionsRequest::default()).api_keys;
    served
        .iter()
        .map(|api| ApiKey::from_code(api.api_key).unwrap())
        .collect()
}

/// The requests name the topic, group and transactional id `t`, and the topic with this id.
fn walk(client: &mut Client, topic_id: Uuid) -> Vec<(ApiKey, String)> {
    let source = &mut Source {
        random: fastrand::Rng::with_seed(1),
        topic_id,
    };
    // The answer to ApiVersions counts the changes to the cluster.
    let apis = advertised(client)
        .into_iter()
        .filter(|api| *api != ApiKey::ApiVersions);
    let apis = apis.flat_map(|api| [api; ROUNDS]);
    apis.map(|api| {
        (
            api,
            ask_api(api, client, source).unwrap_or_else(|| panic!("no answer to {}", api.name())),
        )
    })
    .collect()
}

fn populate(admin: &mut Client) -> Uuid {
    for name in ["t", "hidden"] {
        admin.create_topic(name, 2, &[("retention.ms", "987654321")]);
        admin.produce(name, 0, batch(["hidden"])).unwrap();
        admin.commit("t", name, 0, 1);
        admin.commit("hidden", name, 0, 1);
    }
    admin.create_user("hidden");
    admin.create_acls([acl(
        Permission::Allow,
        "hidden",
        Operation::Read,
        Resource::Topic,
        "t",
    )]);
    admin
        .set_quota(Some("hidden"), "producer_byte_rate", Some(1e9))
        .unwrap();
    admin.topic("hidden").topic_id
}

/// All that a request could change. The epoch counts the changes to the cluster's metadata.
fn state(admin: &mut Client) -> impl PartialEq + Debug + use<> {
    let software = ApiVersionsRequest {
        client_software_name: "a".into(),
        client_software_version: "1".into(),
        ..Default::default()
    };
    (
        admin.call_version(3, &software).finalized_features_epoch,
        admin.call(&ListGroupsRequest::default()).groups,
        ["t", "hidden"].map(|name| {
            (
                admin.values(name, 0),
                admin.values(name, 1),
                admin.committed("t", name, 0),
                admin.committed("t", name, 1),
            )
        }),
    )
}

#[test]
fn before_a_login_only_api_versions_and_sasl_are_answered() {
    let secured = Secured::started(&[]);
    let source = &mut Source {
        random: fastrand::Rng::with_seed(1),
        topic_id: Uuid::max(),
    };
    for api in advertised(&mut secured.stranger()) {
        let is_answered = ask_api(api, &mut secured.stranger(), source).is_some();
        assert_eq!(
            is_answered,
            matches!(api, ApiKey::ApiVersions | ApiKey::SaslHandshake),
            "{api}"
        );

        let mut halfway = secured.stranger();
        halfway.call(&SaslHandshakeRequest {
            mechanism: "SCRAM-SHA-256".into(),
        });
        halfway.send_token("n,,n=admin,r=nonce");
        let is_answered = ask_api(api, &mut halfway, source).is_some();
        assert_eq!(
            is_answered,
            api == ApiKey::SaslAuthenticate,
            "{api}, halfway"
        );
    }
}

#[test]
fn a_user_without_rights_learns_nothing_and_changes_nothing() {
    let secured = Secured::started(&[]);
    let (nobody, admin) = (
        &mut secured.new_user("nobody"),
        &mut secured.client("admin"),
    );
    let of_an_empty_broker = walk(nobody, Uuid::max());
    let hidden = populate(admin);
    let before = state(admin);

    for (empty, full) in of_an_empty_broker
        .into_iter()
        .zip(walk(nobody, Uuid::max()))
    {
        assert_eq!(empty, full);
    }
    let mut unrefused = BTreeSet::from_iter(advertised(admin));
    unrefused.retain(|api| !NEVER_REFUSED.contains(api));
    for (api, response) in walk(nobody, hidden) {
        assert!(!response.contains("hidden"), "{response}");
        if response.contains("_AUTHORIZATION_FAILED") {
            unrefused.remove(&api);
        }
    }
    assert_eq!(unrefused, [].into());
    assert_eq!(state(admin), before);
}

#[test]
fn a_user_that_may_only_describe_reads_no_record_and_changes_nothing() {
    let secured = Secured::started(&[]);
    let (auditor, admin) = (
        &mut secured.new_user("auditor"),
        &mut secured.client("admin"),
    );
    let hidden = populate(admin);
    // Finding a transaction's coordinator would create its topic, so that is left out.
    for (resource, name) in [
        (Resource::Topic, "*"),
        (Resource::Group, "*"),
        (Resource::Cluster, CLUSTER),
    ] {
        let allow = |operation| acl(Permission::Allow, "auditor", operation, resource, name);
        admin.create_acls([Operation::Describe, Operation::DescribeConfigs].map(allow));
    }
    let before = state(admin);
    let responses = walk(auditor, hidden);
    assert!(
        responses
            .iter()
            .any(|(_, response)| response.contains("hidden"))
    );
    assert!(
        responses
            .iter()
            .all(|(_, response)| !response.contains("Records([b"))
    );
    assert_eq!(state(admin), before);
}

/// An API that is new to the broker fails here until it is audited, or is shown to change nothing.
#[test]
fn each_change_is_audited() {
    let users = (0..200)
        .filter_map(ApiKey::from_code)
        .map(|it| format!("User:{};", it.name()));
    let super_users = format!(
        "super.users={}",
        String::from_iter(users).trim_end_matches(';')
    );
    let secured = Secured::started(&[
        super::audit::AUDITED,
        &super_users,
        "auto.create.topics.enable=false",
    ]);
    let admin = &mut secured.client("admin");
    let is_read = |api: ApiKey| {
        let verbs = [
            "Describe",
            "List",
            "Fetch",
            "Metadata",
            "OffsetForLeaderEpoch",
            // A node has one directory.
            "AlterReplicaLogDirs",
            "Sasl",
            "ApiVersions",
        ];
        verbs.iter().any(|it| api.name().contains(it)) && !EVERYDAY_WRITES.contains(&api)
    };
    let topic_id = populate(admin);
    let source = &mut Source {
        random: fastrand::Rng::with_seed(1),
        topic_id,
    };
    let (reads, writes): (Vec<_>, Vec<_>) =
        advertised(admin).into_iter().partition(|it| is_read(*it));
    let changes_from = |admin: &mut Client, offset| {
        let records = admin.read_from(AUDIT_TOPIC, 0, offset).into_iter();
        let records =
            records.map(|(_, it)| serde_json::from_slice::<serde_json::Value>(&it).unwrap());
        Vec::from_iter(records.filter(|it| it["type"] == "change"))
    };

    // The audit log's own upkeep changes the metadata, so the epoch is no measure here.
    let before = (contents(admin), changes_from(admin, 0));
    for api in reads
        .into_iter()
        .filter(|it| !it.name().starts_with("Sasl"))
    {
        (0..ROUNDS).for_each(|_| _ = ask_api(api, admin, source).unwrap());
    }
    assert_eq!((contents(admin), changes_from(admin, 0)), before);

    for api in writes
        .into_iter()
        .filter(|it| !EVERYDAY_WRITES.contains(it))
    {
        // Past its first few failures a user's are only counted, so each API has a user of its own.
        let user = &mut secured.new_user(api.name());
        let mut is_audited = false;
        // An earlier API may have deleted it.
        admin.call(&create_topic_request("t", 2, 1, &[]));
        source.topic_id = admin.topic("t").topic_id;
        for _ in 0..ROUNDS {
            let (contents_before, known) = (
                contents(admin),
                admin.offset(AUDIT_TOPIC, 0, LATEST).unwrap(),
            );
            let response = ask_api(api, user, source).unwrap();
            let has_changed = contents(admin) != contents_before;
            wait_until(&format!("a record of {response}"), || {
                let mut new = changes_from(admin, known);
                new.retain(|it| {
                    it["operation"] == api.name()
                        && it["principal"] == format!("User:{}", api.name())
                });
                is_audited |= !new.is_empty();
                !has_changed || new.iter().any(|it| it["outcome"] == "success")
            });
        }
        assert!(is_audited, "{api} is not audited");
    }
}

/// The topics, settings, users, ACLs, quotas, groups and offsets.
fn contents(admin: &mut Client) -> String {
    let topics = admin
        .call(&MetadataRequest {
            topics: None,
            ..Default::default()
        })
        .topics;
    let resource = |resource_type, name: &str| DescribeConfigsResource {
        resource_type,
        resource_name: name.into(),
        configuration_keys: None,
    };
    let resources = vec![
        resource(2, "t"),
        resource(2, "u"),
        resource(32, "t"),
        resource(4, ""),
        resource(4, "1"),
    ];
    let any = DescribeAclsRequest {
        resource_type_filter: 1,
        pattern_type_filter: 1,
        operation: 1,
        permission_type: 1,
        resource_name_filter: None,
        principal_filter: None,
        host_filter: None,
    };
    let parts = (
        Vec::from_iter(topics.iter().filter(|it| !it.is_internal)),
        admin.call(&DescribeConfigsRequest {
            resources,
            ..Default::default()
        }),
        admin.call(&DescribeUserScramCredentialsRequest { users: None }),
        admin.call(&any),
        admin.call(&DescribeClientQuotasRequest::default()),
        admin.call(&ListGroupsRequest::default()),
        [0, 1].map(|it| {
            (
                admin.offset("t", it, EARLIEST),
                admin.offset("t", it, LATEST),
                admin.call(&committed_request("t", "t", it)),
            )
        }),
    );
    format!("{parts:?}")
}
