"""A tour of Cairn's API with grpcio. See ../README.md for how to run it."""

import os
import sys
import time
import uuid

import grpc
from cairn.v1 import checkpoints_pb2, checkpoints_pb2_grpc, runs_pb2, runs_pb2_grpc

SERVER = os.environ["CAIRN_SERVER"].removeprefix("http://")
AUTH = (("authorization", f"Bearer {os.environ['CAIRN_TOKEN']}"),)
SCRIPT = "echo reading; tr a-z A-Z < .cairn/attachments/*/notes.txt > loud.txt; echo written"


def show(event: runs_pb2.Event) -> None:
    if event.HasField("text"):
        print(event.text.delta, end="", flush=True)


def watch(runs: runs_pb2_grpc.RunServiceStub, name: str, cursor: int) -> runs_pb2.Run:
    """Print the events after `cursor`, over as many connections as it takes, and return the finished run."""
    for _ in range(60):
        try:
            for reply in runs.WatchRun(runs_pb2.WatchRunRequest(name=name, after_sequence=cursor), metadata=AUTH):
                show(reply.event)
                cursor = reply.event.sequence
                if reply.event.HasField("end"):
                    return reply.event.end
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        time.sleep(1)
    raise TimeoutError(f"lost the server; {name} goes on without us")


def main(channel: grpc.Channel) -> None:
    runs = runs_pb2_grpc.RunServiceStub(channel)
    checkpoints = checkpoints_pb2_grpc.CheckpointServiceStub(channel)

    # With an id of our own, sending this twice would still make one run.
    submission = runs_pb2.Submission(
        run_id=uuid.uuid4().hex,
        agent="shell",
        prompt=SCRIPT,
        attachments=[runs_pb2.Attachment(filename="notes.txt", content=b"hello from a client\n")],
    )
    stream = runs.StreamRun(runs_pb2.StreamRunRequest(submission=submission), metadata=AUTH)
    run = next(stream).run
    first = next(stream).event
    show(first)

    # Hanging up does not stop the run. The last sequence number is all that it takes to go on.
    stream.cancel()
    print(f"reconnecting after event {first.sequence}")
    run = watch(runs, run.name, first.sequence)
    if run.state != runs_pb2.RUN_STATE_COMPLETED:
        sys.exit(f"{run.error.message} ({run.error.reason})")

    wanted = checkpoints_pb2.ReadFileRequest(checkpoint=run.checkpoint.name, path=b"loud.txt")
    content = b"".join(piece.data for piece in checkpoints.ReadFile(wanted, metadata=AUTH))
    print(f"loud.txt in turn {run.checkpoint.turn}: {content.decode()}", end="")

    slow = runs_pb2.Submission(session=run.session, prompt="rm loud.txt; sleep 600")
    run = runs.CreateRun(runs_pb2.CreateRunRequest(submission=slow), metadata=AUTH).run
    run = runs.CancelRun(runs_pb2.CancelRunRequest(name=run.name), metadata=AUTH).run
    print(f"second run: {runs_pb2.RunState.Name(run.state)}")

    try:
        runs.GetRun(runs_pb2.GetRunRequest(name="runs/no-such-run"), metadata=AUTH)
    except grpc.RpcError as error:
        reasons = [trailer.value for trailer in error.trailing_metadata() if trailer.key == "cairn-reason"]
        print("a run that does not exist:", *reasons)


if __name__ == "__main__":
    with grpc.insecure_channel(SERVER) as channel:
        main(channel)
