FROM localhost/tuplegrid:dev
COPY handlers.py ./
