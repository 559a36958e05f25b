import argparse
import json

from gateway.cli import bench


def command(capsys, *arguments):
    bench.add_arguments(parser := argparse.ArgumentParser())
    return bench.run(parser.parse_args(arguments)), *capsys.readouterr()


def test_a_mixed_batch_writes_every_token_asked_for(server, capsys):
    flags = "--workloads", "batch", "--clients", "2", "--json", "--extra", '{"seed": 1}'
    status, out, err = command(capsys, f"{server.url}/v1", "endless", "tuned", *flags)
    assert (status, err) == (0, "")
    [result] = json.loads(out)["results"]
    assert (result["requests"], result["output_tokens"]) == (2, 2 * 64)
    assert result["prompt_tokens"] > 2 * 64 and result["first_token_ms"]["p50"] > 0


def test_a_wrong_model_is_told_the_right_ones(server, capsys):
    status, _, err = command(capsys, server.url, "endless", "absent")
    assert status == 1 and "'absent' does not exist" in err and "Available models" in err
