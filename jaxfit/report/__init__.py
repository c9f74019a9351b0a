"""Ways to look at a result."""


def write_views(result, folder, *, map_path, model_files, command, html):
    pass
