"""The built-in domains of `offbeat improve`, each chosen by `improve.adapter=MODULE`."""
