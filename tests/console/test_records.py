"""Finding records, and reading them."""

import re
import time
from base64 import b64encode
from urllib.request import urlopen

from confluent_kafka import Producer
from playwright.sync_api import expect

from harness import MARKUP, SHOTS, follow, shoot, visit

FLAGS = ["--set=log.cleaner.backoff.ms=200", "--set=log.initial.task.delay.ms=0"]


def find(page, **fields):
    for name in ("From", "To", "Partition", "Key", "Text", "Field"):
        page.get_by_label(name, exact=True).fill(fields.get(name, ""))
    page.get_by_role("button", name="Find").click()


def column(page, label):
    return page.locator(f"td[data-label={label}]")


def fetched_bytes(cluster):
    """On node 1."""
    with urlopen(f"{cluster.console}metrics") as page:
        samples = re.findall(r"^ringlane_\w*fetched_bytes_total\S* (\S+)$", page.read().decode(), re.MULTILINE)
    assert samples
    return sum(map(float, samples))


def test_a_record_is_found_by_key_text_field_and_time_across_partitions(cluster, page):
    cluster.run("topic create orders --partitions 6")
    cluster.register("orders-value", [{"name": "id", "type": "long"}, {"name": "city", "type": "string"}])
    now_ms = int(time.time() * 1000)
    records = [
        {"key": f"k{n}", "value_json": {"id": n, "city": f"Town-{n}."}, "timestamp": now_ms - (n < 297) * 3_600_000}
        for n in range(300)
    ]
    cluster.produce("orders", records, "--value-schema")
    before = fetched_bytes(cluster)
    follow(page, "Topics", "orders", "Find records")
    for fields, keys in [
        ({"Key": "k17"}, ["k17"]),
        ({"Text": "Town-250."}, ["k250"]),
        ({"Field": "id=42"}, ["k42"]),
        ({"From": "15m"}, [re.compile("k29[789]")] * 3),
    ]:
        find(page, **fields)
        expect(column(page, "Key")).to_have_text(keys)
        expect(page.get_by_role("status")).to_contain_text("Done")
    shoot(page, "search")
    assert fetched_bytes(cluster) == before
    find(page, From="yesterday")
    expect(page.get_by_role("alert")).to_contain_text("yesterday")

    find(page, Key="k17")
    follow(page, "schema 1")
    expect(page.locator(".whole")).to_contain_text('"city"')
    expect(page.locator("main img")).to_have_count(0)
    shoot(page, "schema")
    follow(page, "Schemas")
    expect(page.locator("tbody td")).to_have_text(["orders-value", "AVRO", "BACKWARD", "1", "1"])


def test_a_long_search_can_be_stopped_and_goes_on(cluster, page):
    cluster.run("produce long --compression zstd", lines=("x" * 10_000 + "\n") * 10_000 + "needle\n")
    visit(page, "search?name=long")
    find(page, Text="needle")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_contain_text("Stopped: 0 found")
    page.get_by_role("button", name="Go on").click()
    expect(page.get_by_role("status")).to_contain_text("Done: 1 found in 10,001 records", timeout=90_000)


def test_a_record_is_shown_whole_and_downloaded(cluster, page):
    value, headers = "é" * 20_000 + MARKUP, [{"key": f"h{n}", "value": "v"} for n in range(40)]
    cluster.produce("whole", [{"key_base64": b64encode((42).to_bytes(8)).decode(), "value": value, "headers": headers}])
    visit(page, "records?name=whole&partition=0")
    expect(column(page, "Key")).to_contain_text("the integer 42")
    expect(column(page, "Key")).not_to_contain_text("*")
    column(page, "Offset").get_by_role("link").click()
    expect(page.locator(".whole code").last).to_have_text(value)
    expect(column(page, "Name")).to_have_count(40)
    with page.expect_download() as download:
        follow(page, "Download the value")
    assert download.value.path().read_text() == value


def test_aborted_records_are_marked(cluster, page):
    cluster.run("topic create payments")
    producer = Producer({"bootstrap.servers": cluster.bootstrap, "transactional.id": "t"})
    producer.init_transactions(60)
    for value, end in [("undone", producer.abort_transaction), ("kept", producer.commit_transaction)]:
        producer.begin_transaction()
        producer.produce("payments", value, partition=0)
        producer.flush(60)
        end(60)
    visit(page, "records?name=payments&partition=0&offset=start")
    expect(column(page, "Value")).to_have_text(["undone", "kept"])
    expect(column(page, "Time")).to_have_text([re.compile("Zaborted$"), re.compile("Z$")])
    shoot(page, "aborted")


def test_the_pages_of_a_compacted_topic_join_up(cluster, page):
    settings = "--set cleanup.policy=compact --set segment.ms=100 --set min.cleanable.dirty.ratio=0"
    cluster.run(f"topic create state {settings}")
    cluster.produce("state", [{"key": "busy" if n % 100 else f"k{n // 100}", "value": "v"} for n in range(6000)])
    deadline = time.monotonic() + 60
    while len(cluster.run("consume state --until-end").splitlines()) > 1000:
        assert time.monotonic() < deadline
        cluster.run("produce state --key busy", lines="v\n")
    visit(page, "records?name=state&partition=0&offset=start")
    for step, first in [(None, 0), ("Later", 25), ("Earlier", 0)]:
        follow(page, *filter(None, [step]))
        expect(column(page, "Key")).to_have_text([f"k{n}" for n in range(first, first + 25)])
    page.get_by_label("From offset, time or age").fill("soon")
    expect(page.get_by_role("alert")).to_contain_text("soon")


def test_a_refresh_keeps_the_focus_the_scroll_and_the_rows(cluster, page):
    cluster.run("produce live", lines="old\n" * 30)
    page.set_viewport_size({"width": 1200, "height": 400})
    visit(page, "records?name=live&partition=0")
    link = page.get_by_role("link", name="20", exact=True)
    link.focus()
    scroll = page.evaluate("scrollY")
    cluster.run("produce live", lines="new\n" * 30)
    expect(page.get_by_text("its next offset is 60")).to_be_attached()
    expect(link).to_be_focused()
    expect(column(page, "Value")).to_have_text(["old"] * 25)
    assert page.evaluate("scrollY") == scroll > 0


def test_no_view_is_wider_than_a_phone(cluster, page):
    topic = "a-long-name-" * 8
    cluster.run(f"produce {topic} --key k", lines="y" * 300 + "\n")
    page.set_viewport_size({"width": 360, "height": 700})
    for view in ("overview", "topics", "topic", "records", "record", "search"):
        visit(page, f"{view}?name={topic}&partition=0&offset=0")
        page.reload()
        expect(page.locator("#content .card").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
        page.screenshot(path=SHOTS / f"phone-{view}.png")
