"""By default Ray asks cloud metadata addresses where it runs, and reports that telemetry is off."""


def make_offline_environment(home_directory):
    """Return the variables that prevent both, and write a file for Ray in `home_directory`."""
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
