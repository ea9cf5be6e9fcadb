"""Many jobs from a folder or a table to a folder of pictures.

`rows` reads and checks the jobs, `plan` names their pictures, `runner` makes those that are missing, and
`output` keeps the folder's manifest and contact sheet.
"""
