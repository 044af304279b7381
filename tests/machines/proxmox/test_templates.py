import pytest

DRY = {"dryRun": "true"}
SHARED = {"scsi0": "ceph:base-9000-disk-0,size=8G"}


@pytest.fixture(autouse=True)
def two_nodes(pve):
    pve.node("home", cpu=0.9)
    pve.node("idle", cpu=0)
    for node in ("home", "idle"):
        pve.storage(node, "ceph", 100, shared=1)


@pytest.mark.parametrize(
    ("drives", "cause"),
    [
        (
            {"scsi0": "local-lvm:base-9000-disk-0,size=8G"},
            "its scsi0 is on local storage local-lvm",
        ),
        ({"virtio3": "size=8G,file=local-lvm:disk"}, "its virtio3 is on local storage local-lvm"),
        ({"efidisk0": "local-lvm:efi,efitype=4m"}, "its efidisk0 is on local storage local-lvm"),
        ({"tpmstate0": "local-lvm:tpm"}, "its tpmstate0 is on local storage local-lvm"),
        ({"ide2": "local:iso/debian.iso,media=cdrom"}, "its ide2 is on local storage local"),
        ({"sata1": "/dev/disk/by-id/a:b"}, "its sata1 is a device of that node"),
    ],
)
async def test_one_local_drive_keeps_the_clone_on_the_template_s_node(pve, placer, drives, cause):
    pve.template(9000, "home", **SHARED | drives)
    nodes = (await placer.place(template=9000, query=DRY))["nodes"]
    assert nodes["idle"] == f"template 9000 can be cloned only on home: {cause}"
    answer = await placer.place(template="9000")
    assert (answer["node"], answer["storage"]) == ("home", "local-lvm")
    pve.build(answer, template=9000)


async def test_a_clone_to_another_node_gets_a_shared_storage(pve, placer):
    harmless = {"ide2": "none,media=cdrom", "unused0": "local-lvm:old", "scsihw": "virtio-scsi-pci"}
    pve.template(9000, "home", **SHARED, **harmless)
    answer = await placer.place(template=9000)
    assert answer == {"node": "idle", "vmid": 100, "storage": "ceph", "fullClone": False}
    pve.build(answer, template=9000)
    assert await placer.node(template=9000, diskGiB=500) == "home"
    refused = await placer.refusal(template=9000, node="idle", storage="local-lvm")
    assert "not shared, so a clone from another node cannot use it" in refused["nodes"]["idle"]


@pytest.mark.parametrize(
    ("drives", "storage", "full"),
    [
        (SHARED, "ceph", False),
        (SHARED | {"ide2": "local:iso/debian.iso,media=cdrom"}, "ceph", False),
        (SHARED, "local-lvm", True),
        (SHARED | {"scsi1": "local-lvm:data,size=1G"}, "ceph", True),
        ({"scsi0": "thick:base,size=8G"}, "thick", True),
    ],
    ids=["its own storage", "with an ISO", "another storage", "two storages", "plain LVM"],
)
async def test_the_answer_says_when_the_clone_must_be_full(pve, placer, drives, storage, full):
    pve.storage("home", "thick", 100, plugintype="lvm")
    pve.template(9000, "home", **drives)
    answer = await placer.place("web", template=9000, storage=storage)
    assert answer["fullClone"] is full
    pve.build(answer, template=9000)
    assert await placer.place("web", template=9000, storage=storage) == answer
    await pve.server.close()
    assert await placer.place("web", template=9000, storage=storage) == answer


async def test_a_vm_that_is_no_template_is_cloned_in_full(pve, placer):
    pve.guest(9000, "home", 512, status="stopped")
    assert (await placer.place(template=9000))["fullClone"] is True


async def test_a_guest_that_exists_has_the_field_too_since_terraform_reads_it(pve, placer):
    pve.guest(500, "home", 512, name="web")
    assert [(await placer.place("web", template=9000))["fullClone"] for _ in range(2)] == [True] * 2


async def test_each_node_that_cannot_take_the_clone_says_why(pve, placer):
    pve.template(9000, "home", **SHARED)
    pve.node("arm", **{"host-arch": "aarch64"})
    pve.node("no-ceph")
    pve.storage("no-ceph", "nfs", 100, shared=1)
    pve.storage("idle", "nfs", 100, shared=1)
    nodes = (await placer.refusal(template=9000, storage="nfs"))["nodes"]
    assert nodes == {
        "arm": "not x86_64, as template 9000",
        "no-ceph": "a storage of template 9000 is not available",
        "idle": "storage nfs cannot be used: it is not available on the template's node",
        "home": "storage nfs cannot be used: it is not on the node",
    }


@pytest.mark.parametrize(
    ("hidden", "cause"),
    [("storage", "cannot see whether ceph is shared"), ("config", "403 Permission check failed")],
)
async def test_what_the_token_cannot_see_is_taken_to_be_local(pve, placer, hidden, cause):
    pve.template(9000, "home", **SHARED)
    if hidden == "storage":
        pve.hidden_storages.add("ceph")
    else:
        del pve.configs[9000]
    answer = await placer.place(template=9000)
    note = answer["notes"][0]
    assert answer["fullClone"]
    assert answer["node"] == "home"
    assert cause in note
    assert note.endswith("so its storage is taken to be local")


async def test_a_template_that_cannot_be_cloned(pve, placer):
    pve.node("dead", status="offline")
    pve.template(9000, "dead", **SHARED)
    pve.guest(9001, "home", 1, kind="lxc", template=1)
    reasons = (await placer.refusal(template=9000))["nodes"]
    assert reasons["idle"] == "template 9000 is on dead, which is offline"
    assert (await placer.refusal(template=9001))["error"] == "template 9001 is a container"
    assert "9002 does not exist" in (await placer.refusal(template=9002))["error"]


async def test_a_repeat_outlives_its_template(pve, placer):
    pve.template(9000, "home", **SHARED)
    answer = await placer.place("web", template=9000)
    pve.destroy(9000)
    assert await placer.place("web", template=9000) == answer
