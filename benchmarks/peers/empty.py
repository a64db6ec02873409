def train(config):
    for step in range(config["results"]):
        yield {"score": config["x"] + step}
