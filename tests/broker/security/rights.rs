//! What ACLs allow, and when a change to them takes effect.

use ringlane_common::security::acl::Operation::{self, *};
use ringlane_common::security::acl::Permission::{Allow, Deny};
use ringlane_common::security::acl::Resource::{Group, Topic};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::Secured;
use crate::support::*;

const DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

fn allow(operation: Operation, topic: &str) -> AclCreation {
    acl(Allow, "ann", operation, Topic, topic)
}

/// A broker with these topics, its administrator, and ann.
fn with_topics(topics: &[&str]) -> (Secured, Client, Client) {
    let secured = Secured::started(&["group.initial.rebalance.delay.ms=0"]);
    let (mut admin, ann) = (secured.client("admin"), secured.new_user("ann"));
    topics
        .iter()
        .for_each(|topic| admin.create_topic(topic, 1, &[]));
    (secured, admin, ann)
}

#[test]
fn a_request_is_served_for_the_topics_that_are_allowed_and_also_after_kill_9() {
    let (mut secured, mut admin, _) = with_topics(&["app-a", "app-secret", "other"]);
    admin.create_acls([
        allow(Write, "app-"),
        acl(Deny, "*", Write, Topic, "app-secret"),
    ]);
    secured.broker.kill_and_start();
    let (mut admin, mut ann) = (secured.client("admin"), secured.client("ann"));

    let mut request = produce_request("other", -1, [(0, batch(["x"]))]);
    for topic in ["app-a", "app-secret", "missing"] {
        request
            .topic_data
            .extend(produce_request(topic, -1, [(0, batch(["x"]))]).topic_data);
    }
    let mut response = ann.call(&request);
    response.responses.sort_by(|a, b| a.name.cmp(&b.name));
    assert_eq!(
        appended(&response),
        [Ok(0), Err(DENIED), Err(DENIED), Err(DENIED)]
    );
    assert_eq!(ann.fetch("app-a", 0, 0).error_code, DENIED);
    ann.producer_id();

    // Closing is the only way to tell a producer that wants no answer.
    ann.send(&produce_request("other", 0, [(0, batch(["x"]))]))
        .unwrap();
    ann.assert_closed();
    assert_eq!(
        ["app-a", "app-secret", "other"].map(|topic| admin.values(topic, 0).len()),
        [1, 0, 0]
    );
}

#[test]
fn listings_and_their_cursors_name_only_what_may_be_described() {
    let (_secured, mut admin, mut ann) = with_topics(&["a", "b", "c", "d"]);
    admin.create_acls([
        allow(Read, "a"),
        allow(AlterConfigs, "b"),
        allow(Describe, "c"),
        acl(Allow, "ann", Read, Group, "mine"),
    ]);
    let request = MetadataRequest {
        topics: None,
        include_topic_authorized_operations: true,
        ..Default::default()
    };
    let listed = ann
        .call(&request)
        .topics
        .into_iter()
        .map(|topic| (topic.name.unwrap(), topic.topic_authorized_operations));
    let (read, describe) = (1 << Read as i32, 1 << Describe as i32);
    assert_eq!(
        Vec::from_iter(listed),
        [("a".into(), read | describe), ("c".into(), describe)]
    );
    let named = ann.call_version(0, &metadata_request("b")).topics;
    assert_eq!(
        Vec::from_iter(named.iter().map(|topic| topic.error_code)),
        [DENIED]
    );

    let mut request = DescribeTopicPartitionsRequest {
        response_partition_limit: 1,
        ..Default::default()
    };
    request.cursor = ann.call(&request).next_cursor;
    assert_eq!(request.cursor.as_ref().unwrap().topic_name, "c");
    let last = ann.call(&request);
    assert_eq!((last.topics.len(), last.next_cursor), (1, None));

    for (group, topic) in [("mine", "a"), ("mine", "b"), ("theirs", "a")] {
        admin.commit(group, topic, 0, 7);
    }
    let groups = ann.call(&ListGroupsRequest::default()).groups;
    assert_eq!(
        Vec::from_iter(groups.iter().map(|group| &group.group_id)),
        ["mine"]
    );
    let mut request = committed_request("mine", "a", 0);
    request.groups[0].topics = None;
    for version in [9, 10] {
        assert_eq!(
            ann.call_version(version, &request).groups[0].topics.len(),
            1
        );
    }
}

#[test]
fn a_topic_is_created_on_first_use_only_by_one_who_may_create_it() {
    let (_secured, mut admin, mut ann) = with_topics(&[]);
    admin.create_acls([allow(Write, "*"), allow(Create, "own-")]);
    let mut first_use = |name| {
        ann.call(&MetadataRequest {
            allow_auto_topic_creation: true,
            ..metadata_request(name)
        })
        .topics[0]
            .error_code
    };
    assert_eq!(
        [first_use("own-1"), first_use("other")],
        [ErrorCode::NONE, DENIED]
    );
    assert_eq!(
        admin.topic("other").error_code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
}

#[test]
fn a_revocation_reaches_an_open_session_and_a_waiting_fetch() {
    let (secured, mut admin, mut ann) = with_topics(&["idle", "waited"]);
    admin.create_acls([allow(Read, "*")]);
    let session_id = ann
        .call(&FetchRequest {
            session_epoch: 0,
            ..fetch_request("idle", [(0, 0)])
        })
        .session_id;
    let next = |session_epoch| FetchRequest {
        session_id,
        session_epoch,
        ..Default::default()
    };
    assert_eq!(ann.call(&next(1)).responses, []);
    admin.create_acls([acl(Deny, "ann", Read, Topic, "idle")]);
    assert_eq!(
        ann.call(&next(2)).responses[0].partitions[0].error_code,
        DENIED
    );
    assert_eq!(
        secured.new_user("bob").call(&next(3)).error_code,
        ErrorCode::FETCH_SESSION_ID_NOT_FOUND
    );

    let fetches = || {
        secured
            .broker
            .metrics()
            .sum_with("ringlane_requests_total", "\"Fetch\"")
    };
    let (before, waiting) = (
        fetches(),
        FetchRequest {
            max_wait_ms: 50_000,
            min_bytes: 1,
            ..fetch_request("waited", [(0, 0)])
        },
    );
    let id = ann.send(&waiting).unwrap();
    wait_until("the fetch to start", || fetches() > before);
    admin.create_acls([acl(Deny, "ann", All, Topic, "waited")]);
    admin.produce("waited", 0, batch(["secret"])).unwrap();
    let data = ann
        .receive::<FetchRequest>(id)
        .unwrap()
        .responses
        .remove(0)
        .partitions
        .remove(0);
    assert_eq!(
        (data.error_code, data.high_watermark, records(&data)),
        (DENIED, -1, vec![])
    );
}

#[test]
fn a_regular_expression_assigns_no_topic_that_may_not_be_described() {
    let (_secured, mut admin, mut ann) = with_topics(&["seen", "secret"]);
    admin.create_acls([allow(Read, "seen"), acl(Allow, "ann", Read, Group, "g")]);
    ann.commit("g", "seen", 0, 0);
    let join = ConsumerGroupHeartbeatRequest {
        group_id: "g".into(),
        member_id: "m".into(),
        rebalance_timeout_ms: 30_000,
        subscribed_topic_regex: Some("se.*".into()),
        topic_partitions: Some(Vec::new()),
        ..Default::default()
    };
    let assigned = ann.call(&join).assignment.unwrap().topic_partitions;
    assert_eq!(
        Vec::from_iter(assigned.iter().map(|topic| topic.topic_id)),
        [admin.topic("seen").topic_id]
    );
    let described = ann.call(&ConsumerGroupDescribeRequest {
        group_ids: vec!["g".into()],
        ..Default::default()
    });
    let described = format!("{described:?}");
    assert!(
        described.contains("seen") && !described.contains("secret"),
        "{described}"
    );
    let by_name = ConsumerGroupHeartbeatRequest {
        subscribed_topic_names: Some(vec!["secret".into()]),
        ..join
    };
    assert_eq!(ann.call(&by_name).error_code, DENIED);
}

/// A member with a regular expression, which accepts whatever it is assigned.
struct Matcher(Client, ConsumerGroupHeartbeatRequest);

impl Matcher {
    fn new(mut client: Client, id: &str) -> Self {
        client.find_coordinator("g");
        let join = ConsumerGroupHeartbeatRequest {
            group_id: "g".into(),
            member_id: id.into(),
            rebalance_timeout_ms: 30_000,
            subscribed_topic_regex: Some("t.*".into()),
            topic_partitions: Some(Vec::new()),
            ..Default::default()
        };
        Self(client, join)
    }

    /// Sends a heartbeat, and counts the partitions that it then has.
    fn partitions(&mut self) -> usize {
        let Self(client, request) = self;
        let response = client.call(request);
        if response.error_code.is_ok() {
            request.member_epoch = response.member_epoch;
        }
        if let Some(assignment) = response.assignment {
            request.topic_partitions = Some(assignment.topic_partitions);
        }
        let owned = request.topic_partitions.iter().flatten();
        owned.map(|topic| topic.partitions.len()).sum()
    }
}

#[test]
fn partitions_go_to_the_members_that_may_describe_them_as_acls_change() {
    let (mut secured, mut admin, ann) = with_topics(&[]);
    admin.create_topic("t", 4, &[]);
    admin.create_acls([acl(Allow, "ann", Read, Group, "g")]);
    let mut members = [
        Matcher::new(ann, "a"),
        Matcher::new(secured.client("admin"), "b"),
    ];
    let until = |members: &mut [Matcher; 2], counts| {
        wait_until("the assignment", || {
            members.each_mut().map(Matcher::partitions) == counts
        });
    };
    until(&mut members, [0, 4]);
    admin.create_acls([allow(Read, "t")]);
    until(&mut members, [2, 2]);

    // The coordinator knows whose rights count before that member's next heartbeat.
    admin.create_acls([acl(Deny, "ann", Describe, Topic, "t")]);
    until(&mut members, [0, 4]);
    let epoch = members[1].1.member_epoch;
    secured.broker.kill_and_start();
    members[1].0 = secured.client("admin");
    wait_until("the coordinator", || {
        members[1].0.call(&members[1].1).error_code.is_ok()
    });
    assert_eq!(
        (members[1].partitions(), members[1].1.member_epoch),
        (4, epoch)
    );
}

#[test]
fn naming_a_dead_letter_topic_needs_the_right_to_write_there() {
    let (_secured, mut admin, mut ann) = with_topics(&["dlq.own", "dlq.other"]);
    admin.create_acls([
        allow(Write, "dlq.own"),
        acl(Allow, "ann", AlterConfigs, Group, "g"),
    ]);
    let mut set = |topic: &str| {
        let setting = AlterableConfig {
            name: "errors.deadletterqueue.topic.name".into(),
            value: Some(topic.into()),
        };
        let resource = AlterConfigsResource {
            resource_type: 32,
            resource_name: "g".into(),
            configs: vec![setting],
        };
        ann.call(&AlterConfigsRequest {
            resources: vec![resource],
            validate_only: false,
        })
        .responses[0]
            .error_code
    };
    assert_eq!(set("dlq.other"), DENIED);
    assert_ne!(set("dlq.own"), DENIED);
}

#[test]
fn settings_open_resources_without_acls_and_name_further_super_users() {
    let secured = Secured::started(&[
        "allow.everyone.if.no.acl.found=true",
        "super.users=User:CN=a,O=b; User:bob",
    ]);
    let (mut ann, mut bob) = (secured.new_user("ann"), secured.new_user("bob"));
    ann.create_topic("t", 1, &[]);
    ann.create_acls([acl(Deny, "bob", All, Topic, "t")]);
    assert_eq!(ann.produce("t", 0, batch(["x"])), Err(DENIED));
    assert_eq!(bob.produce("t", 0, batch(["x"])), Ok(0));
}

#[test]
fn denials_are_all_counted_and_a_few_are_logged() {
    let secured = Secured::started(&[]);
    let mut anonymous = secured.broker.client();
    (0..500).for_each(|_| assert_eq!(anonymous.topic("a\nERROR").error_code, DENIED));
    assert_eq!(
        secured
            .broker
            .metrics()
            .sum_with("ringlane_denials_total", "Topic"),
        500.0
    );
    let log = secured.broker.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("denied")).collect();
    assert!((1..200).contains(&lines.len()));
    for part in [
        "principal=\"User:ANONYMOUS\"",
        "operation=Describe",
        "resource=Topic",
        "name=\"a\\nERROR\"",
    ] {
        assert!(lines[0].contains(part), "{}", lines[0]);
    }
}

#[test]
fn a_bad_acl_is_refused_by_its_field_and_the_others_are_made() {
    let (_secured, mut admin, _) = with_topics(&[]);
    let good = allow(Read, "t");
    let (creations, fields): (Vec<_>, Vec<_>) = [
        (
            AclCreation {
                principal: "ann".into(),
                ..good.clone()
            },
            "principal",
        ),
        (
            AclCreation {
                host: "example.test".into(),
                ..good.clone()
            },
            "host",
        ),
        (
            AclCreation {
                operation: 1,
                ..good.clone()
            },
            "operation",
        ),
        (
            AclCreation {
                permission_type: 0,
                ..good.clone()
            },
            "permission type",
        ),
        (
            AclCreation {
                resource_pattern_type: 2,
                ..good.clone()
            },
            "pattern type",
        ),
        (
            AclCreation {
                resource_type: 4,
                ..good.clone()
            },
            "kafka-cluster",
        ),
        (allow(Read, ""), "resource name"),
        (allow(Read, &"n".repeat(2000)), "1024 bytes"),
        (good, ""),
    ]
    .into_iter()
    .unzip();
    for (result, field) in admin
        .call(&CreateAclsRequest { creations })
        .results
        .into_iter()
        .zip(fields)
    {
        assert_eq!(result.error_code.is_ok(), field.is_empty());
        assert!(
            result.error_message.unwrap_or_default().contains(field),
            "{field}"
        );
    }
}
