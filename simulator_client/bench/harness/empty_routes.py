"""A FastAPI app that does nothing, served as the service is, on a socket that it inherits."""

import socket
import sys

import uvicorn
from fastapi import FastAPI

app = FastAPI()


@app.post("/dispatch")
@app.post("/assign")
@app.post("/assign/batch")
@app.post("/events")
@app.post("/workflows")
@app.post("/machines")
async def nothing() -> None:
    pass


# Decorators add from the bottom up, and the timed route must be the first that is tried.
app.router.routes.reverse()

if __name__ == "__main__":
    config = uvicorn.Config(app, access_log=False, log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
