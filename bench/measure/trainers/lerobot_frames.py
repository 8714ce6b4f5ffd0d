"""LeRobot's dataset, shuffled, in 2 workers. torchcodec seeks to a frame in each of two cameras' videos."""

import sys

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from .steps import Accelerator

STEP_SECONDS, STEPS = 0.064, 160

torch.manual_seed(1000)
dataset = LeRobotDataset("bench/noise", sys.argv[1])
Accelerator(STEP_SECONDS).train(torch.utils.data.DataLoader(dataset, 8, shuffle=True, num_workers=2), STEPS)
