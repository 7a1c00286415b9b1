"""Recurrent PPO on CartPole with hidden velocities, through `scan(starts=)` or through the usual masked loop.

A rollout is run again at each epoch, from the state that it began with, and episodes begin anywhere inside it.
The sizes are those of rl-baselines3-zoo's recurrent PPO, which reaches a return of 500 after 100,000 steps.
"""

import argparse
import time
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch import nn
from tqdm import trange

import anyrnn

AGENTS, ROLLOUT, HIDDEN, EPOCHS = 8, 32, 64, 20
DISCOUNT, SMOOTHING, RATE, CLIP, REWARD = 0.98, 0.8, 1e-3, 0.2, 0.1


def scan(cell, x, state, starts):
    return anyrnn.scan(cell, x, state, starts=starts)


def masked_loop(cell, x, state, starts):
    """The same without anyrnn."""
    y = []
    for x_t, keep in zip(x, (~starts).float().unsqueeze(-1)):
        state = cell(x_t, (state[0] * keep, state[1] * keep))
        y.append(state[0])
    return torch.stack(y), state


METHODS = {"scan": scan, "loop": masked_loop}


class Network(nn.Module):
    """The actor and the critic are one each."""

    def __init__(self, outputs, recur):
        super().__init__()
        self.memory, self.recur = nn.LSTMCell(2, HIDDEN), recur
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))

    def forward(self, seen, state, starts):
        y, state = self.recur(self.memory, seen, state, starts)
        return self.head(y), state


class Rollout(NamedTuple):
    states: tuple  # the actor's and the critic's, before the first step
    seen: torch.Tensor  # this and the rest are [ROLLOUT, AGENTS, ...]
    starts: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    advantages: torch.Tensor
    targets: torch.Tensor


class Worlds:
    """`seen` and `starts` are a sequence of one step."""

    def __init__(self, count, seed):
        # With this reset mode, the observation after an episode's last step is the next episode's first.
        mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        self.envs = gymnasium.make_vec("CartPole-v1", count, "sync", vector_kwargs=mode)
        self.seen, self.starts = visible(self.envs.reset(seed=seed)[0]), torch.ones(1, count, dtype=torch.bool)

    def step(self, actions):
        """Gives the agents that ran out of time, and the last that they saw."""
        observations, _, failed, timed_out, info = self.envs.step(actions[0].numpy())
        self.seen, self.starts = visible(observations), torch.as_tensor(failed | timed_out)[None]
        cut_short = np.flatnonzero(timed_out & ~failed)
        return cut_short, visible(list(info["final_obs"][cut_short])) if len(cut_short) else None


def visible(observations):
    """The cart's position and the pole's angle, at about unit scale."""
    return torch.as_tensor(np.asarray(observations)[None, :, [0, 2]]) * torch.tensor([2.0, 20.0])


def zeros(count):
    return torch.zeros(count, HIDDEN), torch.zeros(count, HIDDEN)


def policy(logits):
    return torch.distributions.Categorical(logits=logits, validate_args=False)


@torch.no_grad()
def collect(actor, critic, worlds, states):
    """Gives a rollout, and the states after it."""
    (acting, judging), steps = states, []
    for _ in range(ROLLOUT):
        seen, starts = worlds.seen, worlds.starts
        logits, acting = actor(seen, acting, starts)
        value, judging = critic(seen, judging, starts)
        action = (choice := policy(logits)).sample()
        reward, (cut_short, last) = torch.full((1, AGENTS), REWARD), worlds.step(action)
        if len(cut_short):  # such an episode would have gone on
            state, goes_on = tuple(part[cut_short] for part in judging), torch.zeros(1, len(cut_short), dtype=bool)
            reward[:, cut_short] += DISCOUNT * critic(last, state, goes_on)[0][..., 0]
        steps.append((seen, starts, action, choice.log_prob(action), value[..., 0], reward, worlds.starts))
    seen, starts, actions, log_probs, values, rewards, ended = map(torch.cat, zip(*steps))
    following = torch.cat([values[1:], critic(worlds.seen, judging, worlds.starts)[0][..., 0]])
    advantages = rewards + DISCOUNT * following * ~ended - values
    for t in reversed(range(ROLLOUT - 1)):
        advantages[t] += DISCOUNT * SMOOTHING * advantages[t + 1] * ~ended[t]
    normalised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return Rollout(states, seen, starts, actions, log_probs, normalised, values + advantages), (acting, judging)


def objective(actor, critic, rollout, clip):
    logits, _ = actor(rollout.seen, rollout.states[0], rollout.starts)
    values, _ = critic(rollout.seen, rollout.states[1], rollout.starts)
    ratio = (policy(logits).log_prob(rollout.actions) - rollout.log_probs).exp()
    gain = torch.minimum(ratio * rollout.advantages, ratio.clamp(1 - clip, 1 + clip) * rollout.advantages)
    return (0.5 * (values[..., 0] - rollout.targets).square() - gain).mean()


def train(recur, steps, seed):
    """Gives the actor, and the seconds that went into updates."""
    torch.manual_seed(seed)
    actor, critic = Network(2, recur), Network(1, recur)
    weights = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, RATE, eps=1e-5, fused=True)
    worlds, states, seconds = Worlds(AGENTS, seed * AGENTS), (zeros(AGENTS), zeros(AGENTS)), 0.0
    for number in trange(rollouts := steps // (AGENTS * ROLLOUT), desc="training", leave=False):
        rollout, states = collect(actor, critic, worlds, states)
        left, start = 1 - number / rollouts, time.perf_counter()
        optimizer.param_groups[0]["lr"] = RATE * left
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            objective(actor, critic, rollout, CLIP * left).backward()
            nn.utils.clip_grad_norm_(weights, 0.5)
            optimizer.step()
        seconds += time.perf_counter() - start
    return actor, seconds


@torch.no_grad()
def evaluate(actor, episodes=100):
    """The mean return of new episodes, with the likeliest action at each step."""
    worlds, state = Worlds(episodes, seed=1 << 30), zeros(episodes)
    playing, total = torch.ones(episodes, dtype=torch.bool), 0
    while playing.any():
        logits, state = actor(worlds.seen, state, worlds.starts)
        worlds.step(logits.argmax(-1))
        total += int(playing.sum())
        playing &= ~worlds.starts[0]
    return total / episodes


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="of all agents together")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=["scan"])
    args = parser.parse_args(argv)
    for seed in args.seeds:
        for method in args.methods:
            start = time.perf_counter()
            actor, updating = train(METHODS[method], args.steps, seed)
            seconds = time.perf_counter() - start
            print(
                f"{method}, seed {seed}: return {evaluate(actor):.1f} of at most 500; "
                f"trained in {seconds:.1f} seconds, {updating:.1f} of them in updates"
            )


if __name__ == "__main__":
    main()
