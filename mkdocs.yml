# `tools/dev docs` builds the manual into build/site.
site_name: Kiln
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [tools/devtools/reference.py]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - install.md
  - tutorial.md
  - glossary.md
  - How to:
      - how-to/choose-a-schedule.md
      - how-to/architectures.md
      - how-to/profile.md
      - how-to/troubleshooting.md
  - Writing kernels:
      [language.md, gradients.md, schedules.md, explicit.md, layouts.md, cute.md, targets.md]
  - The library: [kernels.md, products.md, attention.md, recurrences.md, language-model.md]
  - Running kernels: [runtime.md, python.md, bundle-format.md]
  - Tools: [command.md, simulator.md, tuning.md, benchmarking.md]
  - API reference:
      - reference/language.md
      - reference/explicit.md
      - reference/layouts.md
      - reference/library.md
      - reference/runtime.md
      - reference/c.md
      - reference/python.md
  - performance.md
  - The project: [architecture.md, development.md, licences.md]
