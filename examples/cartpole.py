"""Actor-critic on CartPole with hidden velocities, which the agent can only infer from its memory.

Agents' episodes end at different times. The steps of a rollout share one graph (`connected`), each agent's
gradient reaches back into its earlier rollouts but never across its own start (`history`), and values are
bootstrapped without moving the state (`update=False`).
"""

import argparse
import statistics
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import anyrnn

AGENTS, ROLLOUT, HIDDEN, DISCOUNT = 32, 16, 64, 0.98


class Agent(nn.Module):
    """The encoder is inside the cell, because history trains the cell only."""

    def __init__(self):
        super().__init__()
        self.encode, self.memory = nn.Linear(2, HIDDEN), nn.LSTMCell(HIDDEN, HIDDEN)
        self.heads = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 3))

    def initial_state(self, n):
        return torch.zeros(n, HIDDEN), torch.zeros(n, HIDDEN)

    def forward(self, seen, state):
        state = self.memory(self.encode(seen).tanh(), state)
        heads = self.heads(state[0])
        return (heads[:, :2], heads[:, 2]), state


def visible(observations):
    """The cart's position and the pole's angle, at about unit scale."""
    return torch.as_tensor(np.asarray(observations)[:, [0, 2]]) * torch.tensor([1.0, 20.0])


def train(updates, seed):
    torch.manual_seed(seed)
    rnn = anyrnn.Stateful(Agent(), history=ROLLOUT)
    optimizer = torch.optim.Adam(rnn.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, updates)
    # With this reset mode, the observation after an episode's last step is the next episode's first.
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec("CartPole-v1", AGENTS, "sync", vector_kwargs=mode)
    seen, starts = visible(envs.reset(seed=seed)[0]), None
    ages, returns = np.zeros(AGENTS), deque(maxlen=100)
    for _ in (bar := tqdm(range(updates), "training")):
        rollout = []
        with rnn.connected():
            for _ in range(ROLLOUT):
                logits, value = rnn.step(seen, starts=starts)
                policy = torch.distributions.Categorical(logits=logits, validate_args=False)
                action = policy.sample()
                observations, reward, failed, timed_out, info = envs.step(action.numpy())
                reward = torch.as_tensor(reward).float() * (1 - DISCOUNT)
                if len(cut_short := np.flatnonzero(timed_out & ~failed)):
                    with torch.no_grad():
                        last = visible(list(info["final_obs"][cut_short]))
                        reward[cut_short] += DISCOUNT * rnn.step(last, keys=cut_short, update=False)[1]
                seen, starts = visible(observations), torch.as_tensor(failed | timed_out)
                rollout.append((policy.log_prob(action), value, reward, starts))
                returns.extend(ages[starts.numpy()] + 1)
                ages = np.where(starts, 0, ages + 1)
        with torch.no_grad():
            target = rnn.step(seen, starts=starts, update=False)[1]
        targets = []
        for _, _, reward, ended in reversed(rollout):
            targets.insert(0, target := reward + DISCOUNT * target * ~ended)
        log_probs, values, _, _ = map(torch.stack, zip(*rollout))
        advantages = torch.stack(targets) - values
        weights = (advantages.detach() - advantages.detach().mean()) / (advantages.detach().std() + 0.05)
        optimizer.zero_grad()
        (5 * advantages.square() - weights * log_probs).mean().backward()
        nn.utils.clip_grad_norm_(rnn.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        bar.set_postfix_str(f"return {statistics.fmean(returns or [0]):.0f}", refresh=False)
    return statistics.fmean(returns or [0])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1500, help=f"of {AGENTS} agents by {ROLLOUT} steps each")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    print(f"Mean return of the last 100 episodes: {train(args.updates, args.seed):.0f}, of at most 500")


if __name__ == "__main__":
    main()
