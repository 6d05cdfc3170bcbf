"""For --middleware."""


async def echo_key(request, call_next):
    reply = await call_next(request)
    reply.headers["X-Seen-Key"] = request.headers.get("Authorization", "")
    return reply
