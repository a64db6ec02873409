import subprocess

from tunecli.worker import processes

EXEC_LOOP = 'exec /bin/sh -c "$0" "$0"'


def test_read_environment_succeeds_during_exec():
    command = ["/bin/sh", "-c", EXEC_LOOP, EXEC_LOOP]
    with subprocess.Popen(command, env={"TAG": "1"}) as process:
        try:
            environments = {processes._read_environment(process.pid) for _ in range(3000)}
        finally:
            process.kill()
    assert all(b"TAG=1" in environment for environment in environments)
