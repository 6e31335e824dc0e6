project:
  type: website

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    code-overflow: wrap
    include-after-body: search.html
    grid:
      body-width: 950px

website:
  navbar:
    background: primary
    search: true
  page-navigation: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
