"""The source of scripts that several test modules run."""

#: Reports iteration 1, and iteration 2 after SIGTERM. With `--resume`, it reports the next one.
SAVES_ON_SIGTERM = """
    import json, os, pathlib, signal, sys
    saved = pathlib.Path(os.environ["TUNE_CHECKPOINT_DIR"], "epoch")
    if "--resume" in sys.argv:
        print(json.dumps({"training_iteration": int(saved.read_text()) + 1}))
        sys.exit()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    parent = os.getppid()
    print(json.dumps({"training_iteration": 1}))
    signal.sigwait([signal.SIGTERM])
    while "--wrapped" in sys.argv and os.getppid() == parent:
        pass
    print(json.dumps({"training_iteration": 2}))
    saved.write_text("2")
"""
