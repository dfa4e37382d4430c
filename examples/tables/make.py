"""Writes the made-up tables that the manual's examples use."""

from pathlib import Path

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
random = np.random.default_rng(0)

# A year of power use at three sites. Now and then a machine is left running.
power = pd.DataFrame({"date": pd.date_range("2025-01-01", periods=365).repeat(3), "site": list("ABC") * 365})
summer = -np.cos(2 * np.pi * power["date"].dt.day_of_year / 365)
power["temperature"] = (11 + 9 * summer + random.normal(0, 3, len(power))).round(1)
power["humidity"] = (70 - 10 * summer + random.normal(0, 8, len(power))).round()
power["orders"] = random.poisson(40, len(power))
spikes = random.exponential(60, len(power)) * (random.random(len(power)) < 0.08)
usual = (
    200 + power["site"].map({"A": 0, "B": 30, "C": -20}) - 3 * power["temperature"] + 1.5 * power["orders"]
)
power["load"] = (usual + spikes + random.normal(0, 3, len(power))).round(1)
power.loc[random.random(len(power)) < 0.02, "humidity"] = np.nan
power.to_csv(HERE / "power.csv", index=False)
power[-21:].drop(columns="load").assign(date=power["date"] + pd.Timedelta(days=7)).to_csv(
    HERE / "next_week.csv", index=False
)

# rain → river → level, rain → traffic through a square, and wind on its own.
series = pd.DataFrame(random.normal(size=(400, 5)), columns=["rain", "river", "level", "traffic", "wind"])
series["river"] += 0.8 * series["rain"].shift(fill_value=0)
series["level"] += 1.2 * np.tanh(series["river"].shift(fill_value=0))
series["traffic"] += 0.6 * series["rain"].shift(fill_value=0) ** 2
series.round(3).to_csv(HERE / "series.csv", index=False)

# The week before next_week.csv, after new machines have added 40 to the load.
later = power[-42:-21].assign(date=power["date"] + pd.Timedelta(days=7), load=(power["load"] + 40).round(1))
later.to_csv(HERE / "labelled.csv", index=False)

# A year of a cheap gas sensor beside a reference. Heat raises its signal, and its baseline wanders with age.
days = np.arange(365).repeat(2)
sensor = pd.DataFrame({"date": pd.Timestamp("2025-01-01") + pd.to_timedelta(days, "D"), "age": days})
sensor["temperature"] = 14 - 10 * np.cos(2 * np.pi * days / 365) + random.normal(0, 2, len(days))
co = random.gamma(4, 0.5, len(days))
baseline = 0.4 * np.sin(days / 8) + random.normal(0, 0.1, len(days))
sensor["signal"] = co + 0.15 * sensor["temperature"] + baseline
sensor.assign(co=co).round({"temperature": 1, "signal": 2, "co": 2}).to_csv(HERE / "sensor.csv", index=False)
