"""The seven multi-armed bandit policies of Tuomo Tilli's 2019 thesis on bid shading."""
