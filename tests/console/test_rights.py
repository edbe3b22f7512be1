"""With a login and ACLs."""

import re

from playwright.sync_api import expect

from harness import follow, shoot, visit

# The commands are anonymous.
FLAGS = ["--set=authorizer.enable=true", "--set=super.users=User:ANONYMOUS", "--set=admin.login.enable=true"]
LOGIN = {"username": "ann", "password": "a password of ann's"}


def test_a_user_finds_and_reads_only_what_it_may(cluster, page):
    cluster.run("user create ann", lines=LOGIN["password"])
    for topic in ("readable", "listed", "hidden"):
        cluster.register(f"{topic}-value", [{"name": topic, "type": "string"}])
        cluster.produce(topic, [{"value_json": {topic: "a secret"}}], "--value-schema")
    cluster.run("acl allow --principal ann --operation read --topic readable")
    cluster.run("acl allow --principal ann --operation describe --topic listed")
    page.goto(cluster.console)
    follow(page, "Schemas")
    expect(page.locator("tbody a")).to_have_text(["listed-value", "readable-value"])
    follow(page, "Topics")
    expect(page.locator("tbody a")).to_have_text(["listed", "readable"])
    visit(page, "search?name=readable&text=secret")
    expect(page.locator("td[data-label=Value] code")).to_have_text('{"readable":"a secret"}')
    for view in ("search?name=listed&text=secret", "record?name=listed&partition=0&offset=0", "subject?id=3"):
        visit(page, view)
        expect(page.get_by_role("alert")).to_contain_text(
            re.compile("User:ann lacks the right|no subject that this user may")
        )
        expect(page.get_by_text("a secret")).to_have_count(0)
    shoot(page, "denied")
    assert page.request.get(f"{cluster.console}console/download?name=listed&partition=0&offset=0").status == 403
