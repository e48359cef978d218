FROM localhost/tuplegrid:dev
COPY mining.py ./
