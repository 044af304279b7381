import inspect

from extender.sandbox.process import until


async def eventually(condition, what="a condition", timeout=60):
    """Waits until a plain or async function returns something true, and returns that."""

    async def check():
        result = condition()
        return await result if inspect.isawaitable(result) else result

    return await until(check, what, timeout)
