site_name: trl-ext
strict: true
use_directory_urls: false
theme:
  name: mkdocs
  highlightjs: false  # it would come from another host
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/preferences.md
      - tutorials/rewards.md
      - tutorials/agent.md
  - Training:
      - data.md
      - logs.md
      - methods.md
      - sft.md
      - dpo.md
      - online.md
      - agents.md
      - environments.md
      - rewards.md
      - collators.md
      - learner.md
      - models.md
      - multimodal.md
      - diffusion.md
  - Running:
      - runs.md
      - scaling.md
      - vllm.md
      - checkpoints.md
  - The whole job:
      - synthesis.md
      - automation.md
      - evaluate.md
      - export.md
      - server.md
  - Background:
      - from-trl.md
      - from-oxrl.md
      - performance.md
      - results.md
      - architecture.md
      - one-step.md
      - glossary.md
      - Contributing: contributing.md
      - Changelog: changelog.md
  - API:
      - api/trl_ext.md
      - api/trl_ext.data.md
      - api/trl_ext.diffusion.md
      - api/trl_ext.objectives.md
      - api/trl_ext.rewards.md
      - api/trl_ext.synthesis.md
