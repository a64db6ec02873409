"""The RLlib back end. It trains in the trial's own process, without a Ray instance."""
