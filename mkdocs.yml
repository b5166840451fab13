site_name: covey
site_description: Train one PyTorch model on a swarm of unreliable machines, or on a cluster
site_dir: build/site
strict: true
exclude_docs: "*.py"
hooks: [docs/source_links.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - demo.md
  - Swarms:
      - training.md
      - strategies.md
      - long-runs.md
      - checkpoints.md
      - accidents.md
      - monitor.md
      - sites.md
      - experts.md
      - networking.md
      - security.md
  - Clusters:
      - cluster.md
      - cluster-algorithms.md
      - collectives.md
      - cluster-toolkit.md
      - data.md
      - launching.md
      - c-interface.md
  - Frameworks:
      - lightning.md
      - transformers.md
      - albert.md
      - migrating.md
      - migrating-bagua.md
  - Building blocks:
      - averaging.md
      - compression.md
      - dht.md
      - network.md
  - Background:
      - guarantees.md
      - performance.md
      - design.md
  - API reference:
      - reference/optim.md
      - reference/integrations.md
      - reference/cluster.md
      - reference/data.md
      - reference/moe.md
      - reference/averaging.md
      - reference/compression.md
      - reference/dht.md
      - reference/net.md
      - reference/utils.md
      - reference/errors.md
