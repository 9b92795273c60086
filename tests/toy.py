"""An integrating tank under noisy, low-gain P control with setpoint 50. Rewards are negative."""

import numpy as np

import leeway

TASK = leeway.Task(
    reward="-abs(level - 50)",
    failure="level > 75",
    observations={"level": {}},
    actions={"pump": {"min": 0, "max": 10}},
)
EPISODE_LENGTH = 20
COMMON_SETTINGS = {"steps": 1000, "hidden": (32, 32)}
BCQ_SETTINGS = COMMON_SETTINGS | {
    "proposal_hidden": (32, 32),
    "perturbation": 0.5,
    "discount": 0.9,
    "warm_up_steps": 250,
    "target_rate": 0.05,
}
SAC_SETTINGS = COMMON_SETTINGS | {"discount": 0.9, "batch_size": 64, "target_rate": 0.05}
MODEL_SETTINGS = {"model_hidden": (16, 16), "model_steps": 500}
SETTINGS = {
    "cql": SAC_SETTINGS | {"conservatism": 0.1},
    "iql": SAC_SETTINGS | {"inverse_temperature": 30},
    "td3bc": SAC_SETTINGS | {"alpha": 50},
    "rebrac": SAC_SETTINGS | {"actor_bc_weight": 0.02},
    "h2o": SAC_SETTINGS,
    "par": SAC_SETTINGS | {"boldness": 50},
    "vgdf": SAC_SETTINGS | MODEL_SETTINGS | {"boldness": 50},
    "leeway": {"steps": 600, "shortening": 1, "hidden": (32, 32), "batch_size": 32}
    | {"clone_hidden": 32, "clone_steps": 500, "twin_hidden": (16, 16), "twin_steps": 1500},
    "bc": COMMON_SETTINGS,
    "pid": {},
    "mpc": {},
    "pql": BCQ_SETTINGS,
    "rfqi": BCQ_SETTINGS,
    "hydro": BCQ_SETTINGS | MODEL_SETTINGS | {"rollouts": 50},
    "lion": {"steps": 1000, "hidden": (16,), "rollout_length": 10, "batch_size": 16}
    | {"clone_hidden": 32, "clone_steps": 500, "model_hidden": (16, 16), "model_steps": 500},
}


def step_plant(level, pump):
    return level + (pump - 5)


def compute_logged_action(level):
    return 5 + 0.05 * (50 - level)


def step_simulator(state, action):
    return {"level": step_plant(state["level"], action["pump"]) + 0.3}


def make_arrays(episodes=100, seed=0):
    rng = np.random.default_rng(seed)
    levels, pumps = [rng.uniform(35, 65, episodes)], []
    for _ in range(EPISODE_LENGTH):
        pumps.append(np.clip(compute_logged_action(levels[-1]) + rng.normal(0, 1, episodes), 0, 10))
        levels.append(step_plant(levels[-1], pumps[-1]))
    return {
        "observations": np.transpose(levels[:-1]).reshape(-1, 1),
        "actions": np.transpose(pumps).reshape(-1, 1),
        "next_observations": np.transpose(levels[1:]).reshape(-1, 1),
        "terminals": np.zeros(episodes * EPISODE_LENGTH, bool),
    }


def make_log():
    return leeway.read_log(make_arrays(), TASK)


def train(log, method, out, settings=None, **options):
    options = {"simulator": step_simulator, "report": False} | options
    settings = SETTINGS[method] | (settings or {})
    return leeway.train(log, method=method, out=out, settings=settings, **options)


def compute_cost(policy, max_offset=14):
    """Return the mean integrated absolute error, from initial levels within 50 ± `max_offset`."""
    level, total = 50 + np.linspace(-max_offset, max_offset, 50), 0
    for _ in range(EPISODE_LENGTH):
        level = step_plant(level, policy(level))
        total += np.abs(level - 50).mean()
    return total


def load_policy(run, dial=1):
    controller = leeway.Controller(run)

    def compute_action(level):
        window = level[:, None, None], np.full((len(level), 1, 1), 5)
        return controller.act_batch(*window, dial)[0][:, 0]

    return compute_action


class StoppedError(Exception):
    pass


def make_stop_callback(stage, update):
    """Return a progress callback that raises `StoppedError` after `update` updates of `stage`."""

    def on_progress(name, completed_steps, total_steps):
        if name == stage and completed_steps >= update:
            raise StoppedError

    return on_progress


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}
