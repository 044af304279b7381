"""What a store's listeners hear."""

from extender.sandbox import objects


def test_an_object_goes_before_another_of_its_name_comes(world):
    """A relist shows only the new one."""
    heard = []
    world.context.pods.subscribe(
        lambda _, old, new: heard.append((old and old.uid, new and new.uid))
    )
    for uid, labels in (("first", {}), ("first", {"app": "db"}), ("second", {"app": "db"})):
        world.add(objects.merged(objects.pod("p", labels=labels), {"metadata": {"uid": uid}}))
    assert heard == [(None, "first"), ("first", "first"), ("first", None), (None, "second")]
