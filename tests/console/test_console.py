"""The cluster, its topics, groups and queues, and its failures."""

import json
import re
import signal
import time
from contextlib import ExitStack, closing

from confluent_kafka import Consumer
from playwright.sync_api import expect

from harness import MARKUP, Cluster, follow, shoot, visit

FLAGS = ["--object-store=file://{}/objects", "--set=object.store.backup.enable=true"]


def tile(page, label):
    return page.locator(".tiles .card").filter(has=page.get_by_text(label, exact=True)).locator("strong")


def test_the_overview_plots_the_load_of_every_node(cluster, page):
    load = cluster.spawn("bench", f"--bootstrap={cluster.bootstrap}", "--topic=clicks", "--rate=3000", "--duration=5m")
    expect(page.locator("meter")).to_have_count(6)
    expect(page.locator("path").first).to_have_attribute("d", re.compile(r"(L[^LM]+){7}"))
    expect(page.locator(".legend").first).to_contain_text(re.compile(r"Produced [\d.]+ MB/s"))
    shoot(page, "overview")
    follow(page, "Topics", "clicks")
    expect(tile(page, "Produced")).to_have_text(re.compile(r"[\d.]+ MB/s"))
    expect(tile(page, "Size on the leaders' disks")).to_contain_text("MB")
    load.kill()


def test_names_and_records_stay_text(cluster, page):
    record = {
        "key": MARKUP,
        "value": f"<script>alert(2)</script>\n{MARKUP}",
        "headers": [{"key": MARKUP, "value": None}],
    }
    records = [record, {"value_base64": "/wAB"}, {"value": "x" * 5000}]
    cluster.run("produce orders --input json", lines="\n".join(map(json.dumps, records)))
    cluster.run("consume orders --max-records 1 --group", MARKUP)
    follow(page, "Groups")
    expect(page.locator("tbody td")).to_have_text([MARKUP, re.compile("."), "Empty", "2", "0"])
    shoot(page, "groups")
    follow(page, MARKUP)
    expect(page.locator("h1")).to_have_text(f"Group {MARKUP}")
    follow(page, "orders", "Latest records")
    expect(page.locator("code")).to_have_text([MARKUP, record["value"], MARKUP, "ff 00 01", "x" * 512])
    expect(page.locator("main img, main script")).to_have_count(0)
    shoot(page, "records")


def test_a_queue_leads_to_its_dead_letters(cluster, page):
    cluster.run("topic create dlq.jobs --set errors.deadletterqueue.group.enable=true")
    settings = "--set errors.deadletterqueue.topic.name=dlq.jobs --set errors.deadletterqueue.copy.record.enable=true"
    cluster.run(f"group alter workers {settings} --set share.auto.offset.reset=earliest")
    cluster.run("produce jobs", lines="poison\nsecond\nthird\n")
    cluster.run("consume jobs --share-group workers --max-records 1 --acknowledge reject")
    follow(page, "Queues")
    expect(page.locator("tbody td.number")).to_have_text(["2", "0", re.compile("."), "0", "1"])
    shoot(page, "queues")
    follow(page, "dlq.jobs", "Latest records")
    expect(page.get_by_text("poison")).to_be_visible()
    follow(page, "Original record")
    expect(page.locator("h1")).to_have_text("jobs, partition 0, offset 0")
    expect(page.get_by_text("poison")).to_be_visible()


def test_a_group_shows_its_members_and_partitions_with_no_commit(cluster, page):
    cluster.run("topic create events --partitions 2")
    cluster.run("produce events --partition 1", lines="unread\n")
    settings = {"bootstrap.servers": cluster.bootstrap, "client.id": "reader-1", "enable.auto.commit": False}
    for protocol in ("classic", "consumer"):
        with closing(Consumer(settings | {"group.id": protocol, "group.protocol": protocol})) as consumer:
            consumer.subscribe(["events"])
            deadline = time.monotonic() + 60
            while not consumer.assignment():
                assert time.monotonic() < deadline
                consumer.poll(0.1)
            visit(page, f"group?name={protocol}")
            expect(tile(page, "Members")).to_have_text("1")
            expect(page.locator("td[data-label=Owner]")).to_contain_text(["reader-1"] * 2)
            expect(page.locator("td[data-label=Committed]")).to_have_text(["no commit"] * 2)
            shoot(page, "group")
            follow(page, "Groups")
            row = page.get_by_role("row").filter(has=page.get_by_role("link", name=protocol, exact=True))
            expect(row.locator("td[data-label='Partitions with no commit']")).to_have_text("2")
            expect(row.locator("td[data-label=Lag]")).to_have_text("\N{EN DASH}")


def test_a_topic_shows_its_whole_policy_and_its_settings(cluster, page):
    cluster.run("topic create both --set cleanup.policy=compact,delete --set retention.ms=1h")
    follow(page, "Topics", "both")
    expect(page.get_by_text("Cleanup: compact, delete after 1 h")).to_be_visible()
    expect(page.get_by_role("row", name=re.compile("^retention.ms"))).to_contain_text("3600000")
    shoot(page, "settings")


def test_the_backup_and_the_tier_show(cluster, page):
    cluster.run("topic create cold --set remote.storage.enable=true")
    follow(page, "Storage")
    expect(tile(page, "Latest restore point")).to_contain_text("ago", timeout=90_000)
    expect(page.get_by_role("link", name="cold")).to_be_visible()
    shoot(page, "storage")


def test_a_mirror_shows_with_its_topics_and_when_its_source_is_gone(cluster, page, tmp_path):
    follow(page, "Mirrors")
    expect(page.get_by_text("No mirrors to show.")).to_be_visible()
    with ExitStack() as cleanup:
        source = Cluster(tmp_path, cleanup)
        source.run("produce copied", lines="a\nb\n")
        cluster.run(f"mirror create old --source {source.bootstrap}")
        mirror = page.get_by_role("row").filter(has_text=source.bootstrap).first
        expect(page.get_by_role("link", name="copied", exact=True)).to_be_visible()
        expect(mirror.get_by_role("cell", name="0", exact=True)).to_be_visible()
        expect(mirror).not_to_contain_text("degraded")
    expect(mirror).to_contain_text("degraded", timeout=90_000)
    shoot(page, "mirrors")
    cluster.run("mirror promote old --force")


def test_a_wide_topic_is_found_and_paged(cluster, page):
    cluster.run("topic create wide --partitions 5000 --replication-factor 1")
    follow(page, "Topics")
    page.get_by_label("Search").fill("WID")
    expect(page.locator("tbody tr")).to_have_count(1)
    follow(page, "wide", "Last")
    rows = page.locator("tbody").first.locator("tr")
    expect(rows.last).to_contain_text("4999")
    expect(rows).to_have_count(100)


def test_a_frozen_node_shows_with_its_offline_partitions_and_leaves_a_gap(cluster, page):
    line = page.locator("path").first
    expect(line).to_have_attribute("d", re.compile("L"))
    cluster.nodes[1].send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_text("2 of 3")).to_be_visible()
        expect(tile(page, "Offline")).to_have_text(re.compile("^[1-9]"))
        expect(page.get_by_role("link", name="wide").first).to_be_visible()
        shoot(page, "frozen")
    finally:
        cluster.nodes[1].send_signal(signal.SIGCONT)
    expect(page.get_by_text("3 of 3")).to_be_visible()
    expect(line).to_have_attribute("d", re.compile("M.*M"))


def test_a_dead_node_shows_and_so_does_a_dead_console(cluster, page):
    cluster.nodes[2].kill()
    expect(page.get_by_text("2 of 3")).to_be_visible()
    page.emulate_media(color_scheme="dark")
    shoot(page, "degraded")
    cluster.nodes[1].kill()
    follow(page, "Topics")
    expect(page.get_by_role("alert")).to_contain_text("hears no controller")
    expect(page.locator("td[data-label=Health]").first).to_be_visible()
    expect(page.get_by_text("healthy", exact=True)).to_have_count(0)
    follow(page, "Overview")
    expect(page.get_by_text("1 of 3")).to_be_visible()
    cluster.nodes[0].kill()
    expect(page.get_by_role("alert")).to_have_text("The broker does not answer.")
    expect(tile(page, "Nodes live")).to_have_text("? of 3")
