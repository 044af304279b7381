import orjson


async def report(run, *arguments):
    """Each check by its name."""
    result = await run("doctor", "-o", "json", *arguments)
    answer = orjson.loads(result.stdout)
    assert result.returncode == (not answer["healthy"])
    return {check["name"]: check for check in answer["checks"]}


async def findings(run, *arguments):
    """Leaves out that the shared control plane's Deployment has no pods."""
    checks = await report(run, *arguments)
    del checks["installation"]
    return [finding for check in checks.values() for finding in check["findings"]]


async def failures(run, *arguments):
    return [each for each in await findings(run, *arguments) if each["level"] == "failure"]
