website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        contents: tutorials/*.ipynb
      - section: API
        contents:
          - api/99_init.ipynb
          - api/90_cli.ipynb
          - api/01_recipes.ipynb
          - section: Heads
            contents: api/heads/*.ipynb
          - section: Models
            contents: api/models/*.ipynb
          - section: Tasks
            contents: api/tasks/*.ipynb
          - section: Sources
            contents: api/data/sources/*.ipynb
          - section: Formats
            contents: api/data/formats/*.ipynb
          - section: Data
            contents: api/data/*.ipynb
          - section: Training
            contents: api/training/*.ipynb
          - section: Analysis
            contents: api/analysis/*.ipynb
          - section: The engine
            contents: api/engine/*.ipynb
          - section: Studies
            contents: api/study/*.ipynb
          - section: The paper
            contents: api/paper/*.ipynb
          - section: Widgets
            contents: api/widgets/*.ipynb
          - section: Helpers
            contents: [api/00_checks.ipynb, api/02_plots.ipynb, api/03_files.ipynb, api/04_pages.ipynb, api/98_legacy.ipynb]
