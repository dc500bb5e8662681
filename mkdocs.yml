site_name: stoker
site_description: A fast PyTorch data loader for images, with torchvision's pixels and exact resume
site_dir: build/site
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          # Unless it asks for members, `::: name` inserts only the docstring of that name.
          options:
            members: false
            show_root_toc_entry: false
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - own-dataset.md
      - opencv.md
      - dataframes.md
      - self-supervised.md
      - segmentation.md
      - clip-and-diffusion.md
      - distributed.md
      - migrating.md
  - Data and speed:
      - formats.md
      - remote.md
      - tuning.md
      - ray.md
      - command-line.md
  - troubleshooting.md
  - What to expect:
      - performance.md
      - ops.md
      - pixels.md
      - reliability.md
  - API reference:
      - reference/loader.md
      - reference/data.md
      - reference/formats.md
      - reference/transforms.md
      - reference/recipes.md
      - reference/integrations.md
      - reference/storage.md
  - Inside:
      - architecture.md
      - core.md
