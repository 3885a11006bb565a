"""The training methods by name. Importing this loads none of them."""

from dataclasses import dataclass

from trl_ext.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Method:
    stem: str  # its classes are `{stem}Trainer` and `{stem}Config`
    module: str  # in `trl_ext.trainers`, or in `trl_ext.diffusion`
    paper: str = ""  # with its arXiv number
    data: str = "preference"
    reference: bool = True
    aliases: tuple[str, ...] = ()  # oxRL's names

    @property
    def is_online(self) -> bool:
        return self.module.startswith("online")


METHODS = {
    "sft": Method("SFT", "sft", data="sft", reference=False),
    "cpt": Method("CPT", "sft", data="text", reference=False),
    "rft": Method("RFT", "rft", "Yuan 2023, 2308.01825", data="scored", reference=False),
    "kd": Method("KD", "kd", "Hinton 2015, 1503.02531", data="sft", reference=False),
    "reward": Method("Reward", "reward", "Ouyang 2022, 2203.02155", reference=False, aliases=("rm",)),
    "dpo": Method("DPO", "dpo", "Rafailov 2023, 2305.18290"),
    "cdpo": Method("CDPO", "preference.noisy", "Mitchell 2023"),
    "robust_dpo": Method("RobustDPO", "preference.noisy", "Chowdhury 2024, 2403.00409"),
    "exo": Method("EXO", "preference.noisy", "Ji 2024, 2402.00856"),
    "focalpo": Method("FocalPO", "preference.noisy", "Liu 2025, 2501.06645"),
    "wpo": Method("WPO", "preference.noisy", "Zhou 2024, 2406.11827"),
    "ipo": Method("IPO", "preference.shapes", "Azar 2023, 2310.12036"),
    "hinge": Method("Hinge", "preference.shapes", "Zhao 2023, 2305.10425"),
    "gpo": Method("GPO", "preference.shapes", "Tang 2024, 2402.05749"),
    "discopop": Method("DiscoPOP", "preference.shapes", "Lu 2024, 2406.08414"),
    "f_dpo": Method("FDPO", "preference.shapes", "Wang 2023, 2309.16240", aliases=("fdpo",)),
    "chi_po": Method("ChiPO", "preference.shapes", "Huang 2024, 2407.13399", aliases=("chipo",)),
    "h_dpo": Method("HDPO", "preference.shapes", "Omura 2024, 2411.07595", aliases=("hdpo",)),
    "odpo": Method("ODPO", "preference.scored", "Amini 2024, 2402.10571"),
    "sppo": Method("SPPO", "preference.scored", "Wu 2024, 2405.00675"),
    "fpo": Method("FPO", "preference.entities", "trl-fpo 0.0.15"),
    "nca": Method("NCA", "preference.anchored", "Chen 2024, 2402.05369"),
    "apo": Method("APO", "preference.anchored", "D'Oosterlinck 2024, 2408.06266"),
    "dpop": Method("DPOP", "preference.anchored", "Pal 2024, 2402.13228"),
    "dpo_nll": Method("DPNLL", "preference.anchored", "Pang 2024, 2404.19733", aliases=("dpnll",)),
    "cal_dpo": Method("CalDPO", "preference.anchored", "Xiao 2024, 2412.14516", aliases=("caldpo",)),
    "dpo_shift": Method("DPOShift", "preference.anchored", "Yang 2025, 2502.07599", aliases=("dposhift",)),
    "minor_dpo": Method("MinorDPO", "preference.anchored", "Xie 2024, 2408.09834"),
    "c2_dpo": Method("C2DPO", "preference.anchored", "Asadi 2025, 2502.17507", aliases=("c2dpo",)),
    "bpo": Method("BPO", "preference.anchored", "Sun 2025, 2506.03557"),
    "r_dpo": Method("RDPO", "preference.length", "Park 2024, 2403.19159", aliases=("rdpo",)),
    "sampo": Method("SamPO", "preference.length", "Lu 2024, 2406.10957"),
    "orpo": Method("ORPO", "preference.reference_free", "Hong 2024, 2403.07691", reference=False),
    "simpo": Method("SimPO", "preference.reference_free", "Meng 2024, 2405.14734", reference=False),
    "cpo": Method("CPO", "preference.reference_free", "Xu 2024, 2401.08417", reference=False),
    "cpo_simpo": Method(
        "CPOSimPO", "preference.reference_free", "Xu 2024; Meng 2024", reference=False, aliases=("cposimpo",)
    ),
    "alphapo": Method("AlphaPO", "preference.reference_free", "Gupta 2025, 2501.03884", reference=False),
    "spo": Method("SPO", "preference.reference_free", "Sun 2025, Findings of EMNLP", reference=False),
    "aot": Method("AOT", "preference.coupled", "Melnyk 2024, 2406.05882"),
    "dr_dpo": Method("DrDPO", "preference.coupled", "Wu 2024, 2407.07880", aliases=("drdpo",)),
    "beta_dpo": Method("BetaDPO", "preference.coupled", "Wu 2024, 2407.08639", aliases=("betadpo",)),
    "alpha_dpo": Method("AlphaDPO", "preference.coupled", "Wu 2024, 2410.10148"),
    "kto": Method("KTO", "unpaired", "Ethayarajh 2024, 2402.01306", data="unpaired"),
    "bco": Method("BCO", "unpaired", "Jung 2024, 2404.04656", data="unpaired"),
    "grpo": Method("GRPO", "online.grpo", "Shao 2024, 2402.03300", "prompt", False),
    "async_grpo": Method("AsyncGRPO", "online.asynchronous", "Fu 2025, 2505.24298", "prompt", False),
    "dr_grpo": Method("DrGRPO", "online.grpo", "Liu 2025, 2503.20783", "prompt", False),
    "dapo": Method("DAPO", "online.grpo", "Yu 2025, 2503.14476", "prompt", False),
    "gspo": Method("GSPO", "online.grpo", "Zheng 2025, 2507.18071", "prompt", False),
    "cispo": Method("CISPO", "online.grpo", "MiniMax 2025, 2506.13585", "prompt", False),
    "sapo": Method("SAPO", "online.grpo", "Gao 2025, 2511.20347", "prompt", False),
    "gmpo": Method("GMPO", "online.grpo", "Zhao 2025, 2507.20673", "prompt", False),
    "sgrpo": Method("SGRPO", "online.grpo", "oxRL 1.7.2", "prompt", False, aliases=("rlhf", "rlaif")),
    "rloo": Method("RLOO", "online.grpo", "Ahmadian 2024, 2402.14740", "prompt"),
    "reinforce_pp": Method("ReinforcePP", "online.grpo", "Hu 2025, 2501.03262", "prompt"),
    "remax": Method("ReMax", "online.grpo", "Li 2023, 2310.10505", "prompt"),
    "ppo": Method("PPO", "online.ppo", "Schulman 2017, 1707.06347", "prompt"),
    "online_dpo": Method("OnlineDPO", "online.preference", "Guo 2024, 2402.04792", "prompt"),
    "spin": Method("SPIN", "online.preference", "Chen 2024, 2401.01335", "sft"),
    "online_rft": Method("OnlineRFT", "online.supervised", "Dong 2023, 2304.06767", "prompt", False),
    "online_kd": Method("OnlineKD", "online.supervised", "Agarwal 2023, 2306.13649", "prompt", False),
    "distillation": Method("Distillation", "online.distillation", "Agarwal 2023, 2306.13649", "prompt", False),
}
# These train no language model, so no command that measures or compares such models takes them.
DIFFUSION_METHODS = {
    "ddpo": Method("DDPO", "ddpo", "Black 2023, 2305.13301", "prompt", False),
    "alignprop": Method("AlignProp", "alignprop", "Prabhudesai 2023, 2310.03739", "prompt", False),
}
WITHOUT_REWARDS = ("spin", "online_kd", "distillation")  # of the online methods
ALL_METHODS = METHODS | DIFFUSION_METHODS
ALIASES = {alias: name for name, method in METHODS.items() for alias in method.aliases}


def method_named(word: str) -> str:
    """A key of `METHODS`, from any of its spellings."""
    if word in DIFFUSION_METHODS:
        raise InputError(f"`{word}` is for diffusion models. Run it as `trl-ext {word}`.")
    if (name := ALIASES.get(word, word.replace("-", "_"))) not in METHODS:
        raise InputError(f"There is no method `{word}`.{did_you_mean(word, METHODS)} `trl-ext methods` lists them.")
    return name
