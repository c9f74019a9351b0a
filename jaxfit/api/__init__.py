"""The Python front end: paths or objects in, one result out. Nothing here prints or writes."""
